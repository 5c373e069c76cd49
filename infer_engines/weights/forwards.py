"""Finds the modules of a trainer that compute something else than their classes, which is what an engine runs.

A `forward` that was replaced on the instance, or a hook, may be harmless, as Liger's kernels and a logger are. So the
model runs once on a few tokens, and each such module's output is compared with that of its class on the same inputs.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from infer_engines.errors import WeightSyncError
from infer_engines.weights.modules import unwrap
from infer_engines.weights.names import abridged
from infer_engines.weights.sharding import is_sharded, reshard
from infer_engines.weights.trees import home_of, repacks_in_eval_mode

# Their hooks move, cast, gather or record tensors. So do TRL's forwards, outside the path that computes its loss.
_FRAMEWORKS = ("torch", "accelerate", "deepspeed", "transformers", "peft", "trl", "infer_engines")
_TOKENS = 32


class Override(NamedTuple):
    """A function that takes part in a module's result. It is stored as `holder[key]`."""

    path: str
    module: nn.Module
    kind: str  # "forward", "hook" or "pre-hook"
    function: Callable[..., Any]
    holder: dict[Any, Any]
    key: object


def find_overrides(model: nn.Module, engine_hooks: Collection[object]) -> list[Override]:
    found = []
    for path, module in model.named_modules():
        if replaced := _replaced_forward(module):
            found.append(Override(path, module, "forward", *replaced))
        for kind, hooks in (("pre-hook", module._forward_pre_hooks), ("hook", module._forward_hooks)):
            for key, hook in hooks.items():
                if _package_of(hook) not in _FRAMEWORKS and hook not in engine_hooks:
                    found.append(Override(path, module, kind, hook, hooks, key))
    return found


def compare(model: nn.Module, engine_hooks: Collection[object]) -> list[str]:
    """What differs, or could not be compared. The model is left as it was."""
    if not (overrides := find_overrides(model, engine_hooks)):
        return []
    comparison = _Comparison()
    try:
        with comparison.installed(overrides):
            run_forward(model, input_ids=torch.arange(_TOKENS)[None] + 3)
            for override in () if is_sharded(model) else overrides:
                if override.kind == "forward" and comparison.verdict(override) is None:
                    _try_on_random_input(override.module)
    except Exception as error:
        return [f"{_describe(overrides[0])}, which could not be run ({type(error).__name__}: {error})"]
    differing = []
    for override in overrides:
        # Text does not reach a vision encoder, and a sharded one cannot run alone. Liger's kernels are known.
        is_assumed = override.kind != "forward" or _package_of(override.function) == "liger_kernel"
        if (verdict := comparison.verdict(override)) is None and not is_assumed:
            differing.append(f"{_describe(override)}, which text does not reach")
        elif verdict is False:
            differing.append(_describe(override))
    return differing


def refuse(differing: list[str]) -> None:
    if differing:
        raise WeightSyncError(
            f"the engine would not compute what this model does, because of {abridged(differing)}: remove that, or "
            "make the change in the module's class and load a native engine from the model"
        )


def run_forward(model: nn.Module, **inputs: Tensor) -> Tensor:
    """The logits of a trainer's own forward pass, with dropout off. For a sharded model it is collective."""
    plain: Any = unwrap(model)
    device = next(model.parameters()).device
    if plain.config.is_encoder_decoder:
        inputs.setdefault("labels", inputs["input_ids"])
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    # DDP's forward pass would wait for the other ranks, and a compiled one would be compiled again.
    while isinstance(model, nn.parallel.DistributedDataParallel) or "_orig_mod" in model._modules:
        model = next(model.children())
    with _evaluating(model):
        logits: Tensor = model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), use_cache=False).logits
    reshard(model)
    return logits


class _Comparison:
    def __init__(self) -> None:
        self._verdicts: dict[tuple[str, str, object], bool] = {}
        self._is_nested = False

    def verdict(self, override: Override) -> bool | None:
        """Whether it changed nothing. None if it never ran."""
        return self._verdicts.get((override.path, override.kind, override.key))

    @contextlib.contextmanager
    def installed(self, overrides: list[Override]) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            if hasattr(torch.compiler, "set_stance"):  # or a layer that is compiled in place would be compiled again
                restore.enter_context(torch.compiler.set_stance("force_eager"))
            for override in overrides:
                restore.callback(override.holder.__setitem__, override.key, override.holder[override.key])
                run = self._run_forward if override.kind == "forward" else self._run_hook
                override.holder[override.key] = partial(run, override)
            yield

    def _run_forward(self, override: Override, /, *args: Any, **kwargs: Any) -> Any:
        module = override.module
        if self._is_nested:  # both sides call the same children, so that rounding does not add up
            return override.function(*args, **kwargs)
        self._is_nested = True
        try:
            expected = type(module).forward(module, *_cloned(args), **_cloned(kwargs))
        finally:
            self._is_nested = False
        return self._record(override, override.function(*args, **kwargs), expected)

    def _run_hook(self, override: Override, module: nn.Module, *given: Any) -> Any:
        values = given if override.kind == "pre-hook" else given[-1]
        expected = _cloned(values)  # a hook may also work in place
        result = override.function(module, *given)
        self._record(override, values if result is None else result, expected)
        return result

    def _record(self, override: Override, result: Any, expected: Any) -> Any:
        is_same = self.verdict(override) is not False and _is_same(result, expected)
        self._verdicts[override.path, override.kind, override.key] = is_same
        return result


def _replaced_forward(module: nn.Module) -> tuple[Callable[..., Any], dict[str, Any], str] | None:
    """The function, and where a call of the module looks it up."""
    state, key = vars(module), "forward"
    forward = state.get(key)
    if _package_of(forward) == "accelerate":  # it moves or autocasts the tensors, and calls the one that it found
        key = "_old_forward" if "_old_forward" in state else key
        forward = state.get("_old_forward") or state.get("_original_forward")
    is_its_own = forward == MethodType(type(module).forward, module)
    if forward is None or is_its_own or _package_of(forward) == "trl" or "_orig_mod" in module._modules:
        return None
    return forward, state, key


def _try_on_random_input(module: nn.Module) -> None:
    """It works for a norm, a linear layer or an MLP."""
    with contextlib.suppress(Exception), _evaluating(module):
        first = next(module.parameters())
        module(torch.randn(1, _TOKENS, first.shape[-1], generator=torch.Generator().manual_seed(0)).to(first))


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training and not repacks_in_eval_mode(module)]
    try:
        for module in training:
            module.training = False
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def _is_same(result: Any, expected: Any) -> bool:
    """Within the rounding of another kernel. Either may have further outputs, such as attention weights."""
    ours, theirs = ([leaf for leaf in tree_leaves(each) if isinstance(leaf, Tensor)] for each in (result, expected))
    if theirs and not ours:
        return False
    for first, second in zip(ours, theirs, strict=False):
        dtypes = [first.dtype, second.dtype]
        if torch.is_autocast_enabled(first.device.type):
            dtypes.append(torch.get_autocast_dtype(first.device.type))
        tolerance = max([1e-4, *(2 * torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)])
        first, second = first.float(), second.to(first.device).float()
        if first.shape != second.shape:
            return False
        if not (torch.equal(first, second) or (first - second).norm() <= tolerance * second.norm()):
            return False
    return True


def _cloned(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, values)


def _package_of(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return (home_of(function) or type(function).__module__).partition(".")[0]


def _describe(override: Override) -> str:
    what = "replaced forward" if override.kind == "forward" else f"forward {override.kind}"
    return f"the {what} of {override.path or 'the model itself'}"
