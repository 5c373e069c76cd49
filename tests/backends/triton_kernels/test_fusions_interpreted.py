"""The fused kernels under Triton's interpreter. It has no bfloat16, so float16 shows the roundings."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers.integrations import moe
from transformers.models.llama import modeling_llama
from triton.runtime.interpreter import InterpretedFunction

from infer_engines import devices
from infer_engines.backends.native.attention.kv_cache import LayerShape
from infer_engines.backends.native.cpu.recorder import CpuRecorder
from infer_engines.backends.native.cuda import experts, pointwise
from infer_engines.backends.native.cuda.attention import attend
from infer_engines.backends.native.cuda.fusions import CudaKernelSet
from infer_engines.backends.native.fusions.modules import Fusions
from infer_engines.backends.native.runner import Runner, inference_on, scheduler_for
from infer_engines.backends.native.scheduler import Sequence
from infer_engines.backends.native.startup import kernel_selection, self_test
from infer_engines.backends.native.startup.fusion_checks import FusionChecks
from infer_engines.backends.native.startup.kernel_selection import KernelSelection
from infer_engines.backends.native.startup.verdicts import MismatchError
from infer_engines.weights.trees import mirror
from tests.backends.triton_kernels.recording import record_launches
from tests.support import fusions, graphs, models, oracle
from tests.support.architectures import tiny_of
from tests.support.engines import request, rollout
from tests.support.routing import assert_recorded, change_routers_

CPU = torch.device("cpu")
TOKENS = [5, 9, 7]
SMALL = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_key_value_heads": 1}

in_each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


@in_each_dtype
@pytest.mark.parametrize("width", [80, 1500])
@pytest.mark.parametrize("kind", fusions.NORMS)
def test_norm(kind, width, dtype):
    fusions.assert_normalises(kind, width, dtype)


@in_each_dtype
@pytest.mark.parametrize("name", fusions.ACTIVATIONS)
def test_gated_activation(name, dtype):
    fusions.assert_activates(name, dtype)


@in_each_dtype
@pytest.mark.parametrize("sizes", fusions.HEADS, ids=str)
def test_rotary_with_the_cache_write(sizes, dtype):
    fusions.assert_rotates_and_stores(sizes, dtype)


@in_each_dtype
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("sizes", fusions.GROUP_SIZES, ids=str)
def test_grouped_matmul(sizes, is_transposed, dtype):
    fusions.assert_multiplies_groups(sizes, is_transposed, dtype)


def test_torchs_grouped_matmul_gets_only_what_it_can_take(monkeypatch):
    """Its CPU kernel stands in for Hopper's."""
    monkeypatch.setattr(experts, "has_grouped_mm_kernel", lambda weight: True)
    x, flat, ends = torch.ones(3, 16), torch.ones(513), torch.tensor([1, 3], dtype=torch.int32)
    for weight, kernel in [(flat[:512], "_grouped_mm"), (flat[1:], "grouped_mm_kernel")]:
        with Launches(monkeypatch) as launches:
            out = experts.grouped_mm(x, weight.view(2, 16, 16).mT, ends)
        assert (launches.names, out.unique().tolist()) == ([kernel], [16])


class Launches(TorchDispatchMode):
    """Notes Triton's kernels, and each of torch's operators that does more than view or allocate."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names, run = [], InterpretedFunction.run

        def noted(kernel, *arguments, **options):
            self.names.append(kernel.fn.__name__)
            with _disable_current_modes():
                run(kernel, *arguments, **options)

        monkeypatch.setattr(InterpretedFunction, "run", noted)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if "empty" not in name and (operator._schema.is_mutable or memory_of(result) - memory_of(args)):
            self.names.append(name)
        return result


def memory_of(values):
    return {each.untyped_storage().data_ptr() for each in tree_leaves(values) if torch.is_tensor(each)}


def prepared(model, *, fuses=True):
    """A view of it, and a function that gives its logits for `TOKENS`."""
    config, kernels = model.config, CudaKernelSet(model.dtype, CPU)
    view = KernelSelection(attend, fusions=Fusions(kernels) if fuses else None).prepare_(mirror(model))
    dim = model.model.layers[0].self_attn.head_dim
    shape = LayerShape(config.num_attention_heads, config.num_key_value_heads, *[dim] * 2, model.dtype)

    def logits():
        runner = Runner(self_test.small_cache([shape] * config.num_hidden_layers, None, CPU), attend)
        (queue := scheduler_for(runner.cache, 1, len(TOKENS))).add(Sequence([*TOKENS], logits_from=0))
        with inference_on(CPU):
            return runner.run(view, queue.schedule().spans)

    return view, logits


def launches_of_a_layer(model, monkeypatch, *, fuses=True):
    view, logits = prepared(model, fuses=fuses)
    logits()  # which tests the model's rotary function
    launches, marks, layer = Launches(monkeypatch), [], view.model.layers[-1]
    layer.register_forward_pre_hook(lambda *_: marks.append(len(launches.names)))
    layer.register_forward_hook(lambda *_: marks.append(len(launches.names)))
    with launches:
        logits()
    return Counter(launches.names[slice(*marks)])


@pytest.mark.parametrize(("model_type", "norms", "unfused"), [("qwen3", 4, 55), ("llama", 2, 39)])
def test_launches_of_a_layer(monkeypatch, model_type, norms, unfused):
    """Of the second, since the first also plans the attention of all."""
    model = tiny_of(model_type, **SMALL | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}).half()
    assert launches_of_a_layer(model, monkeypatch, fuses=False).total() >= unfused
    found = launches_of_a_layer(model, monkeypatch)
    assert found.total() <= 18, found
    assert (found["rms_norm_kernel"], found["store_kernel"], found["gated_kernel"]) == (norms, 1, 1)
    assert not {"cat", "mul", "neg"} & found.keys()


def scaled(query, key):
    return query * 3, key


def changed_in_place(query, key):
    key[..., 0] = 5
    return query, key


@pytest.mark.parametrize("change", [scaled, changed_in_place])
def test_model_that_goes_on_after_its_rotary_embedding(monkeypatch, change):
    def attention_through(function):
        return lambda module, query, key, *rest, **options: function(module, *change(query, key), *rest, **options)

    model, functions = tiny_of("llama", **SMALL), modeling_llama.ALL_ATTENTION_FUNCTIONS
    unchanged, get = model(torch.tensor([TOKENS])).logits[0], functions.get_interface
    monkeypatch.setattr(functions, "get_interface", lambda *arguments: attention_through(get(*arguments)))
    expected = model(torch.tensor([TOKENS])).logits[0]
    assert (expected - unchanged).abs().max() > 0.01
    torch.testing.assert_close(prepared(model)[1](), expected)


def test_module_that_rounds_elsewhere_keeps_its_own_code(monkeypatch):
    def norm(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt() * self.weight

    def mlp(self, x):
        return self.down_proj((self.act_fn(self.gate_proj(x).float()) * self.up_proj(x)).to(x.dtype))

    def rotary(*arguments, own=modeling_llama.apply_rotary_pos_emb):
        return [heads.to(arguments[0].dtype) for heads in own(*(each.float() for each in arguments))]

    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", norm)
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", mlp)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotary)
    found = launches_of_a_layer(tiny_of("llama", **SMALL).half(), monkeypatch)
    assert (found["rms_norm_kernel"], found["gated_kernel"], found["cat"]) == (0, 0, 2)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_experts_round_as_transformers_does(model_type):
    model = tiny_of(model_type, **SMALL).half()
    model.set_experts_implementation("grouped_mm")
    module, x = model.model.layers[0].mlp.experts, fusions.random(9, 64, dtype=torch.float16, device=CPU)
    shares, chosen = x[:, :8].softmax(1).topk(2)
    assert (fusions.fused(module)(x, chosen, shares) != module(x, chosen, shares)).float().mean() < 0.03


@pytest.fixture
def as_on_cuda(monkeypatch):
    """The list of captured graphs. The CPU's recorder stands in for CUDA's."""
    record_launches(monkeypatch)
    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    monkeypatch.setattr(kernel_selection, "CudaRecorder", CpuRecorder)
    monkeypatch.setattr(kernel_selection, "compare_attention", lambda *arguments: None)  # slow, and tested elsewhere
    return graphs.watch(monkeypatch)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_graphs_of_an_moe_follow_the_trainer_and_record_its_experts(load, as_on_cuda, monkeypatch, model_type):
    def refuse(*arguments, **options):
        raise AssertionError("on a GPU, this depends on a capture or waits for the device")

    model = tiny_of(model_type, **SMALL, num_local_experts=3, intermediate_size=32)
    engine = load(model, share_weights=True, max_model_len=8, kernels=True, graphs=True)
    as_on_cuda.clear()
    for _ in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(moe, "get_best_experts_implementation", refuse)
            patch.setattr(torch.nn.functional, "grouped_mm", refuse)
            responses = engine.infer([request(4)], rollout(n=3, max_tokens=3, return_routed_experts=True))
        oracle.assert_matches(model, responses)
        assert_recorded(model, responses)
        change_routers_(model)
        model.model.norm.weight.data.mul_(2)
    assert sum(graph.replays for graph in as_on_cuda) >= 4
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("llama", {}), ("qwen3_moe", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]})],
)
def test_shared_lora(load, as_on_cuda, monkeypatch, model_type, targets):
    tuned = models.with_lora(tiny_of(model_type, **SMALL, num_local_experts=3), **targets)
    engine, calls, gated = load(tuned, max_model_len=8, kernels=True, graphs=False), [], pointwise.gated_kernel.run
    monkeypatch.setattr(pointwise.gated_kernel, "run", lambda *a, **k: calls.append(1) or gated(*a, **k))
    oracle.assert_matches(tuned, engine.infer([request(4)], rollout(max_tokens=2)))
    assert calls


def off_by_a_little(function):
    return lambda *arguments: function(*arguments) * 1.01


def turned_back(rotate):
    return lambda self, query, key, cos, sin: rotate(self, query, key, cos, -sin)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "check"),
    [
        (pointwise, "rms_norm", off_by_a_little, FusionChecks.compare_norms),
        (pointwise, "gated", off_by_a_little, FusionChecks.compare_activations),
        (experts, "grouped_mm", off_by_a_little, FusionChecks.compare_experts),
        (
            *(CudaKernelSet, "rotate", turned_back),
            lambda checks: checks.compare_rotary(attend, LayerShape(2, 1, 16, 16, torch.float16)),
        ),
    ],
)
def test_self_test_finds_a_wrong_kernel(monkeypatch, owner, name, fault, check):
    check(checks := FusionChecks(CudaKernelSet(torch.float16, CPU), CPU))
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    with pytest.raises(MismatchError):
        check(checks)


def test_wrong_kernel_is_dropped_and_attention_stays(load, as_on_cuda, monkeypatch, caplog):
    monkeypatch.setattr(pointwise, "rms_norm", off_by_a_little(pointwise.rms_norm))
    engine = load(model := tiny_of("llama", **SMALL), max_model_len=8, graphs=True)
    oracle.assert_matches(model, engine.infer([request(4)], rollout(max_tokens=2)))
    assert "runs without fused kernels, which is slower: its norm differs" in caplog.text
