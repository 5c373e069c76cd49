"""Selects the fastest kernels and graphs for a model that also pass the self-test on its device."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from infer_engines import devices
from infer_engines.backends.base import ModelInfo
from infer_engines.backends.native.attention.interface import AttentionKernel
from infer_engines.backends.native.attention.kv_cache import KVCache, LayerShape
from infer_engines.backends.native.cpu.build import KernelUnavailableError
from infer_engines.backends.native.cpu.fusions import CpuKernelSet
from infer_engines.backends.native.cpu.invariant import CpuOperators
from infer_engines.backends.native.cpu.kernels import KernelLora, Kernels
from infer_engines.backends.native.cpu.linears import Linears
from infer_engines.backends.native.cpu.recorder import CpuRecorder
from infer_engines.backends.native.cpu.sampling import CpuSampling
from infer_engines.backends.native.cuda.recorder import CudaRecorder
from infer_engines.backends.native.deterministic.operators import InvariantOperators
from infer_engines.backends.native.deterministic.sampling import InvariantSampling
from infer_engines.backends.native.deterministic.views import make_invariant_
from infer_engines.backends.native.fusions.modules import Fusions
from infer_engines.backends.native.graphs.runner import GraphRunner, Recorder, StepLimits
from infer_engines.backends.native.peft_lora import replace_peft_layers_
from infer_engines.backends.native.recurrent.fusions import RecurrentFusions, fusions_on_cpu, fusions_on_cuda
from infer_engines.backends.native.recurrent.substitutes import DeltaRule, StateSpaceStep
from infer_engines.backends.native.runner import Runner, inference_on, prepare_for_batches_
from infer_engines.backends.native.startup import invariance_checks, memory, self_test
from infer_engines.backends.native.startup.attention_checks import compare_attention
from infer_engines.backends.native.startup.fusion_checks import FusionChecks
from infer_engines.backends.native.startup.recurrent_prefill import recurrent_prefill
from infer_engines.backends.native.startup.sampling_checks import compare_sampling
from infer_engines.backends.native.startup.verdicts import MismatchError
from infer_engines.backends.native.state.layout import StateLayout
from infer_engines.errors import UnsupportedError
from infer_engines.logs import logger
from infer_engines.lora import Lora
from infer_engines.models.local import LocalModel
from infer_engines.sampling.kernels import SamplingKernels

MIXER_PACKAGES = "fla", "mamba_ssm", "causal_conv1d"  # their kernels are not operators that torch dispatches
_reported: set[str] = set()


@dataclass(frozen=True)
class KernelSelection:
    attention: AttentionKernel | None = None
    linears: Linears | None = None
    fusions: Fusions | None = None
    recurrent: RecurrentFusions | None = None
    recorder: type[Recorder] | None = None
    states: StateLayout | None = None
    sampling: SamplingKernels | None = None
    requires_graphs: bool = False
    use_int8_: Callable[[Any], None] | None = None  # in a draft
    operators: InvariantOperators | None = None  # in the place of torch's, with deterministic=True

    def prepare_(self, view: Any) -> Any:
        return prepare_for_batches_(view, self.states, self.use_kernels_)

    def use_kernels_(self, view: Any) -> Any:
        replace_peft_layers_(view)
        if self.linears:
            self.linears.use_in_(view)
        if self.use_int8_:
            self.use_int8_(view)
        if self.fusions:
            self.fusions.use_in_(view)
        if self.recurrent:
            self.recurrent.use_in_(view)
        if self.operators:
            make_invariant_(view, self.operators)
        return view

    def runner(self, cache: KVCache, limits: StepLimits) -> Runner:
        if self.attention and self.recorder:
            return GraphRunner(cache, self.attention, self.recorder, limits, required=self.requires_graphs)
        return Runner(cache, self.attention)


def select_kernels(
    model: LocalModel,
    info: ModelInfo,
    shapes: Sequence[LayerShape],
    states: StateLayout | None,
    switches: Mapping[str, bool | None],
) -> KernelSelection:
    """A switch is True for a feature that must be used, False for one that must not, and None where it helps."""

    def attempt(option: str, make: Callable[[], KernelSelection], loss: str = "") -> KernelSelection | None:
        if (wanted := switches[option]) is False:
            return None
        try:
            made = make()
            return _self_tested(replace(made, states=made.states or states), model, info, shapes)
        except Exception as error:  # a compiler and a driver each have errors of their own
            reason = str(error).strip() or type(error).__name__
            if wanted:
                problem = f"the native backend cannot use {option}=True: {reason}. {getattr(error, 'remedy', '')}"
                raise UnsupportedError(problem.strip()) from error
            _report_fallback(option, loss or f"as with {option}=False", reason, error)
            return None

    packs = memory.may_pack(model, switches["pack_weights"])
    if switches.get("deterministic"):
        selection = attempt("deterministic", partial(_invariant_kernels, model, info, shapes, states))
    elif not devices.is_cuda(model.device):
        selection = attempt("kernels", partial(_cpu_kernels, model, shapes, packs))
    elif selection := attempt("kernels", partial(_triton_kernels, model, shapes)):
        fuse = partial(_with_triton_fusions, selection, model, shapes)
        selection = attempt("kernels", fuse, "without fused kernels") or selection
    if selection is None:
        selection = KernelSelection(
            linears=Linears(model, None, packs=packs) if model.device.type == "cpu" else None, states=states
        )
    elif selection.sampling is None:
        selection = replace(selection, sampling=_sampling_kernels(model, info, required=bool(switches["kernels"])))
    selection = attempt("graphs", partial(_with_graphs, selection, model)) or selection
    return replace(selection, requires_graphs=switches["graphs"] is True)


def _report_fallback(option: str, loss: str, reason: str, error: Exception) -> None:
    """A fault is always a warning. So is the lack of kernels, but only once in a process."""
    message, level = f"The native engine runs {loss}, which is slower: {reason}.", logging.WARNING
    if isinstance(error, KernelUnavailableError):
        message = f"{message} {error.remedy}".strip()
        level = logging.WARNING if option == "kernels" and message not in _reported else logging.INFO
        _reported.add(message)
    logger.log(level, message)


def describe_kernels() -> str:
    try:
        Kernels(torch.float32)
        on_cpu = "built."
    except KernelUnavailableError as error:
        on_cpu = f"none, since {error}. {error.remedy}"
    return f"CPU kernels: {on_cpu} CUDA kernels: Triton is {'' if find_spec('triton') else 'not '}installed"


def _invariant_kernels(
    model: LocalModel, info: ModelInfo, shapes: Sequence[LayerShape], states: StateLayout | None
) -> KernelSelection:
    """Nothing is left to a fallback, whose bits would be others."""
    if model.quantised:
        raise KernelUnavailableError("a quantised layer may compute where torch does not see it")
    if devices.is_cuda(model.device):
        selection = _invariant_triton_kernels(model, shapes, states)
    else:
        selection = _cpu_kernels(model, shapes, packs=False, invariant=True)
    if selection.attention is None:
        raise KernelUnavailableError("the model attends in another dtype than that of its weights")
    # Without the convolution's kernel, which only decodes, a prefill rounds as a decode step does.
    recurrent = selection.recurrent and selection.recurrent.only(DeltaRule, StateSpaceStep)
    states = states and recurrent_prefill(states, model.view(), recurrent)
    sampling = InvariantSampling(_compared_sampling(model, info, invariant=True))
    with inference_on(model.device):
        invariance_checks.compare_sampling_bits(sampling, info, model.dtype, model.device)
        for shape in set(shapes):
            invariance_checks.compare_attention_bits(selection.attention, shape, model.device)
    return replace(selection, recurrent=recurrent, states=states, sampling=sampling)


def _cpu_kernels(
    model: LocalModel, shapes: Sequence[LayerShape], packs: bool | None, *, invariant: bool = False
) -> KernelSelection:
    if model.device.type != "cpu":
        raise KernelUnavailableError(f"there are none for {model.device.type}", "Only a CPU and CUDA have them.")
    kernels = Kernels(model.dtype)
    _compare_lora(kernels)
    attention = kernels.attend if all(map(kernels.takes_layer, shapes)) else None
    if attention:
        _compare_attention(attention, shapes, model.device)
    linears, fusions = Linears(model, kernels, packs=packs, invariant=invariant), Fusions(CpuKernelSet(kernels))
    operators = CpuOperators(kernels) if invariant else None
    return KernelSelection(attention, linears, fusions, fusions_on_cpu(kernels), operators=operators)


def _compare_attention(kernel: AttentionKernel, shapes: Sequence[LayerShape], device: torch.device) -> None:
    with inference_on(device):
        for shape in set(shapes):
            compare_attention(kernel, shape, device)


def _compare_lora(kernels: Kernels) -> None:
    """On random numbers, since an adapter comes after the load, or is still zero then."""
    with inference_on(torch.device("cpu")):
        x, weight, down, up = torch.randn(4, 32, 32, generator=torch.Generator().manual_seed(0), device="cpu").float()
        x, weight, lora = x.to(kernels.dtype), weight.to(kernels.dtype), Lora(down, up, None, 0.25, transposed=False)
        expected = x.double() @ lora.add_to_(weight.double()).T
        gap = (kernels.linear(x, weight, None, lora=KernelLora(lora)) - expected).norm() / expected.norm()
    if not gap < 10 * torch.finfo(kernels.dtype).eps:
        raise MismatchError("its LoRA differs from plain PyTorch's")


def _triton_kernels(model: LocalModel, shapes: Sequence[LayerShape], *, invariant: bool = False) -> KernelSelection:
    if find_spec("triton") is None:
        raise KernelUnavailableError("Triton is not installed", "Install the release of triton that torch asks for.")
    from infer_engines.backends.native.cuda.attention import attend

    _compare_attention(attention := partial(attend, invariant=invariant), shapes, model.device)
    return KernelSelection(attention, recurrent=fusions_on_cuda())


def _invariant_triton_kernels(
    model: LocalModel, shapes: Sequence[LayerShape], states: StateLayout | None
) -> KernelSelection:
    if states and (package := next(filter(find_spec, MIXER_PACKAGES), None)):
        reason = f"transformers may run this model's recurrent layers on {package}, which is not batch-invariant"
        raise KernelUnavailableError(reason, "Load it in an environment without that package.")
    selection = _with_triton_fusions(_triton_kernels(model, shapes, invariant=True), model, shapes)
    from infer_engines.backends.native.cuda.invariant import TritonOperators

    return replace(selection, operators=TritonOperators(model.device))


def _sampling_kernels(model: LocalModel, info: ModelInfo, *, required: bool) -> SamplingKernels | None:
    """If they fail, the model's kernels stay."""
    try:
        return _compared_sampling(model, info)
    except Exception as error:
        reason = str(error).strip() or type(error).__name__
        if required:
            raise UnsupportedError(f"the native backend cannot use kernels=True: {reason}") from error
        logger.warning("The native engine samples with plain PyTorch, which is slower: %s.", reason)
        return None


def _compared_sampling(model: LocalModel, info: ModelInfo, *, invariant: bool = False) -> SamplingKernels:
    if model.device.type == "cpu":
        kernels: SamplingKernels = CpuSampling(Kernels(model.dtype))
    else:
        from infer_engines.backends.native.cuda.sampling import TritonSampling

        kernels = TritonSampling(invariant=invariant)
    with inference_on(model.device):
        compare_sampling(kernels, info, model.dtype, model.device)
    return kernels


def _with_triton_fusions(
    selection: KernelSelection, model: LocalModel, shapes: Sequence[LayerShape]
) -> KernelSelection:
    from infer_engines.backends.native.cuda.fusions import CudaKernelSet

    assert selection.attention is not None
    checks = FusionChecks(kernels := CudaKernelSet(model.dtype, model.device), model.device)
    with inference_on(model.device):
        checks.compare_norms()
        checks.compare_activations()
        for shape in {shape for shape in shapes if shape.dtype is model.dtype}:
            checks.compare_rotary(selection.attention, shape)
        if any(weight.ndim == 3 for weight in model.view().parameters()):
            checks.compare_experts()
    return replace(selection, fusions=Fusions(kernels))


def _with_graphs(selection: KernelSelection, model: LocalModel) -> KernelSelection:
    if selection.attention is None:
        raise KernelUnavailableError("they need the attention kernel")
    if selection.states and selection.states.unpaged:
        raise KernelUnavailableError("some layers run for each sequence alone")
    if devices.is_cuda(model.device):
        return replace(selection, recorder=CudaRecorder)
    if model.quantised:
        raise KernelUnavailableError("a quantised layer may compute where torch does not see it")
    return replace(selection, recorder=CpuRecorder)


def _self_tested(
    selection: KernelSelection, model: LocalModel, info: ModelInfo, shapes: Sequence[LayerShape]
) -> KernelSelection:
    with inference_on(model.device):
        cache = self_test.small_cache(shapes, selection.states, model.device)
        # Its prefill asks for every token's logits, and a graph has a row of them for each sequence.
        runner = selection.runner(cache, StepLimits(self_test.LENGTH, self_test.LENGTH, self_test.LENGTH))
        self_test.compare_logits(runner, view := selection.prepare_(model.view()), model, info)
        if selection.operators:
            invariance_checks.compare_model_bits(runner, view, info)
    if isinstance(runner, GraphRunner) and runner.failure:
        raise KernelUnavailableError(runner.failure)  # of which the runner has already warned
    return selection
