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

from infer_engines import devices
from infer_engines.errors import WeightSyncError
from infer_engines.weights.modules import peel, unwrap
from infer_engines.weights.names import abridged
from infer_engines.weights.sharding import is_sharded, reshard
from infer_engines.weights.trees import home_of, repacks_in_eval_mode

# Their hooks move, cast, gather or record tensors. So do TRL's forwards, outside the path that computes its loss.
_FRAMEWORKS = ("torch", "accelerate", "deepspeed", "transformers", "peft", "trl", "infer_engines")
# Liger's kernels, and ms-swift's move of a LoRA's input. They are also in vision encoders, which text does not reach.
_KNOWN_EQUAL = ("liger_kernel", "swift")
_TOKENS = 32


class Hook(NamedTuple):
    """A user's hook, on the module that has this path in the plain model."""

    path: str
    kind: str  # "hook" or "pre-hook"
    function: Callable[..., Any]


class Override(NamedTuple):
    """A function that takes part in a module's result. It is stored as `holder[key]`."""

    path: str
    module: nn.Module
    kind: str  # "forward", or that of a `Hook`
    function: Callable[..., Any]
    holder: dict[Any, Any]
    key: object


def hooks_of(model: nn.Module) -> list[Hook]:
    """Those that mean the same in a plain copy of the model, which is not so for one under a LoRA."""
    return [Hook(each.path, each.kind, each.function) for each in _plain_hooks(model)]


def keep_hooks_(model: nn.Module, kept: Collection[Hook]) -> None:
    for each in [*_plain_hooks(model)]:
        if (each.path, each.kind, each.function) not in kept:
            del each.holder[each.key]


def find_overrides(model: nn.Module, engine_hooks: Collection[Hook] | None) -> list[Override]:
    """Those that the engine does not run. `engine_hooks` is None if it shares this module, and so has all its hooks."""
    if engine_hooks is None:
        followed = [hook for module in unwrap(model).modules() for hook in _hooks_on(module, "")]
    else:
        followed = [each for each in _plain_hooks(model) if (each.path, each.kind, each.function) in engine_hooks]
    keys = {each.key for each in followed}  # torch numbers the hooks of all modules together
    found: list[Override] = []
    for path, module in model.named_modules():
        found += filter(None, [_replaced_forward(module, path)])
        found += [hook for hook in _hooks_on(module, path) if hook.key not in keys]
    return found


def compare(model: nn.Module, overrides: list[Override]) -> list[str]:
    """What differs, or could not be compared. The model is left as it was. For a sharded one it is collective."""
    comparison = _Comparison()
    try:
        with comparison.installed(overrides), _trainers_autocast(model):
            run_forward(model, input_ids=torch.arange(_TOKENS)[None] + 3)
            for override in () if is_sharded(model) else overrides:
                if override.kind == "forward" and comparison.verdict(override) is None:
                    _try_on_random_input(override.module)
    except Exception as error:
        what = _describe(comparison.running[-1]) if comparison.running else "its forward pass"
        return [f"{what}, which could not be run ({type(error).__name__}: {error})"]
    differing = [_describe(each) for each in overrides if comparison.verdict(each) is False]
    unreached = [each for each in overrides if each.kind == "forward" and comparison.verdict(each) is None]
    unknown = [each for each in unreached if _package_of(each.function) not in _KNOWN_EQUAL]
    return differing + [f"{_describe(each)}, which text does not reach" for each in unknown]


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
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    logits: Tensor = _evaluate(model, **inputs, use_cache=False, return_dict=True).logits
    reshard(model)
    return logits


class _Comparison:
    def __init__(self) -> None:
        self._verdicts: dict[tuple[str, str, object], bool] = {}
        self._is_nested = False
        self.running: list[Override] = []  # the last is the one that raised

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
                override.holder[override.key] = partial(self._run, override)
            yield

    def _run(self, override: Override, /, *args: Any, **kwargs: Any) -> Any:
        self.running.append(override)
        result = (self._run_forward if override.kind == "forward" else self._run_hook)(override, *args, **kwargs)
        self.running.pop()
        return result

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


def _hooks_on(module: nn.Module, path: str) -> Iterator[Override]:
    for kind, hooks in (("pre-hook", module._forward_pre_hooks), ("hook", module._forward_hooks)):
        for key, hook in hooks.items():
            if _package_of(hook) not in _FRAMEWORKS:
                yield Override(path, module, kind, hook, hooks, key)


def _plain_hooks(module: nn.Module, path: str = "") -> Iterator[Override]:
    plain, lora_layers, is_trained_copy = peel(module)
    if not lora_layers and not is_trained_copy:
        yield from _hooks_on(plain, path)
        for name, child in plain.named_children():
            yield from _plain_hooks(child, f"{path}.{name}".removeprefix("."))


def _replaced_forward(module: nn.Module, path: str) -> Override | None:
    state, key = vars(module), "forward"
    if key not in state or "_orig_mod" in module._modules:  # the latter is torch.compile's wrapper
        return None
    forward = state[key]
    if _package_of(forward) == "accelerate":
        if "_old_forward" in state:  # it moves tensors between devices, and looks the one before it up at each call
            key = "_old_forward"
        forward = state.get("_old_forward") or state.get("_original_forward", forward)
    if forward == MethodType(type(module).forward, module) or _package_of(forward) == "trl":
        return None
    return Override(path, module, "forward", forward, state, key)


def _trainers_autocast(model: nn.Module) -> contextlib.AbstractContextManager[object]:
    """accelerate enters it in a `forward` of its own, which the comparison may take the place of."""
    if not any("_original_forward" in vars(module) for module in model.modules()):
        return contextlib.nullcontext()
    from accelerate import state, utils

    context: contextlib.AbstractContextManager[object]
    context = utils.get_mixed_precision_context_manager(native_amp=state.is_initialized())
    return context


def _try_on_random_input(module: nn.Module) -> None:
    """It works for a norm, a linear layer or an MLP."""
    with contextlib.suppress(Exception):
        first = next(module.parameters())
        hidden = torch.randn(1, _TOKENS, first.shape[-1], generator=torch.Generator().manual_seed(0))
        _evaluate(module, hidden.to(first))


def _evaluate(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls it with no dropout and no gradients."""
    modes = {module: module.training for module in model.modules()}
    try:
        _set_modes({module: repacks_in_eval_mode(module) for module in modes})
        with devices.inference_mode(False), torch.no_grad():  # the first also restores the grad mode
            output = model(*args, **kwargs)
        _set_modes(modes)
    except BaseException:  # a `finally` could itself be cut short by Ctrl-C
        _set_modes(modes)
        raise
    return output


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, is_training in modes.items():
        module.training = is_training


def _is_same(result: Any, expected: Any) -> bool:
    """Within the rounding of another kernel, token by token, since the first one's activations dwarf the others'.

    Either may have further outputs, such as attention weights.
    """
    ours, theirs = ([leaf for leaf in tree_leaves(each) if isinstance(leaf, Tensor)] for each in (result, expected))
    if theirs and not ours:
        return False
    for first, second in zip(ours, theirs, strict=False):
        dtypes = [first.dtype, second.dtype]
        if torch.is_autocast_enabled(first.device.type):
            dtypes.append(torch.get_autocast_dtype(first.device.type))
        tolerance = max([1e-4, *(4 * torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)])
        first, second = first.float(), second.to(first.device).float()
        if first.shape != second.shape:
            return False
        gaps = torch.where(first == second, 0, first - second).norm(dim=-1)  # equal infinities have none
        if not (gaps <= tolerance * second.nan_to_num(posinf=0, neginf=0).norm(dim=-1)).all():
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
