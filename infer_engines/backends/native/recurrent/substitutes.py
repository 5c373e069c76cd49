"""The kernels behind the signatures of transformers' functions: the delta rule, a convolution's and Mamba-2's step.

A name only says which kernel to try. Each form of call is run both ways on random numbers, and goes to the kernel from
then on only if the results and the states agree. Any other call goes to the model's own function.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from infer_engines.logs import logger

Call = tuple[tuple[Any, ...], dict[str, Any]]

_LANES = 16  # the kernels take whole vectors
_PACKING = ("cu_seqlens", "seq_idx")  # the options that put several sequences in one row


class DeltaRuleKernel(Protocol):
    def __call__(self, state: Tensor, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """Advances the contiguous float32 `state` in place, and returns what the queries read from it.

        state: [batch, heads, key_dim, value_dim]; query, key: [batch, tokens, key_heads, key_dim];
        value: [batch, tokens, heads, value_dim]; beta: [batch, tokens, heads]; g: as beta, or with key_dim as well
        """


class StateSpaceKernel(Protocol):
    def __call__(self, state: Tensor, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> Tensor:
        """Sets the contiguous float32 `state` to state * decay + outer(x, b), and returns state @ c.

        state: [batch, heads, dim, size]; x: [batch, heads, dim]; decay: [batch, heads]; b, c: [batch, groups, size]
        """


class ConvolutionKernel(Protocol):
    def __call__(self, window: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        """Moves the contiguous `window` on by one token, and convolves it.

        window: [batch, channels, taps]; x: [batch, channels, 1]; weight: [channels, taps]; bias: [channels]
        """


class Substitute(ABC):
    names: ClassVar[tuple[str, ...]]  # how those of the functions end

    @abstractmethod
    def form_of(self, *arguments: Any, **options: Any) -> Hashable | None:
        """All that chooses a path through the function, or None if the kernel cannot take this call."""

    @abstractmethod
    def run(self, *arguments: Any, **options: Any) -> Any: ...

    @abstractmethod
    def examples(self, random: Callable[..., Tensor]) -> Iterator[Call]:
        """A call of each form."""

    def in_place_of(self, own: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

        with torch.no_grad():
            forms = {self._form(*call) for call in self.examples(random) if self._agrees(own, call)} - {None}
        if not forms:
            logger.info("The native engine has no kernel that computes this model's %s.", getattr(own, "__name__", own))
            return own

        def fused(*arguments: Any, **options: Any) -> Any:
            return (self.run if self._form(arguments, options) in forms else own)(*arguments, **options)

        return fused

    def _form(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Hashable | None:
        if any(options.get(name) is not None for name in _PACKING):
            return None
        try:
            return self.form_of(*arguments, **options)
        except TypeError:  # it has another signature
            return None

    def _agrees(self, own: Callable[..., Any], call: Call) -> bool:
        try:
            expected = self._outcome(own, call)
        except Exception:  # it does not have this form
            return False
        found = self._outcome(self.run, call)
        return len(found) == len(expected) and all(map(_is_close, found, expected))

    def _outcome(self, function: Callable[..., Any], call: Call) -> list[Any]:
        """Its results, and its positional arguments as it leaves them."""
        arguments, options = tree_map_only(Tensor, lambda each: each.clone() if each.is_contiguous() else each, call)
        return [each for each in tree_leaves((function(*arguments, **options), arguments)) if isinstance(each, Tensor)]


@dataclass
class DeltaRule(Substitute):
    """Unlike transformers' function it overwrites `initial_state`, which the mixer then has no need to copy back."""

    names = ("delta_rule", "delta_attention")
    kernel: DeltaRuleKernel

    def form_of(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        scale: float | None = None,
        **_: Any,
    ) -> Hashable | None:
        if not (output_final_state and use_qk_l2norm_in_kernel and scale is None and key.ndim == value.ndim == 4):
            return None
        (batch, tokens, key_heads, key_dim), (heads, value_dim) = key.shape, value.shape[2:]
        fits = (
            query.shape == key.shape
            and value.shape[:3] == beta.shape == (batch, tokens, heads)
            and g.shape in (beta.shape, (*beta.shape, key_dim))
            and heads % key_heads == key_dim % _LANES == value_dim % _LANES == 0
            and (initial_state is None or _is_state(initial_state, (batch, heads, key_dim, value_dim), torch.float32))
        )
        return (g.ndim, heads > key_heads, initial_state is None) if fits else None

    def run(self, query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, **options: Any) -> Any:
        if (state := options.get("initial_state")) is None:
            state = value.new_zeros(len(value), value.shape[2], key.shape[3], value.shape[3], dtype=torch.float32)
        return self.kernel(state, query, key, value, g, beta), state

    def examples(self, random: Callable[..., Tensor]) -> Iterator[Call]:
        tokens, heads, key_dim, value_dim = 3, 4, 16, 32
        lengths = random(1).new_tensor([1e-4, 1, 100])[:, None, None]  # so that the epsilon shows
        for channels, key_heads, is_first in itertools.product([(), (key_dim,)], [heads, heads // 2], [False, True]):
            query, key = random(2, 2, tokens, key_heads, key_dim) * lengths
            options = {
                "g": -random(2, tokens, heads, *channels).square(),
                "beta": 2 * random(2, tokens, heads).sigmoid(),
                "initial_state": None if is_first else random(2, heads, key_dim, value_dim),
            }
            switches = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
            yield (query, key, random(2, tokens, heads, value_dim)), options | switches


@dataclass
class StateSpaceStep(Substitute):
    """Mamba-2's, in which a head's channels have one time step and one decay."""

    names = ("state_update",)
    kernel: StateSpaceKernel

    def form_of(
        self,
        state: Tensor,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor | None,
        *,
        dt_bias: Tensor | None,
        dt_softplus: bool,
        z: Tensor | None = None,
        **_: Any,
    ) -> Hashable | None:
        if not (dt_softplus and z is None and d is not None and dt_bias is not None and x.ndim == b.ndim == 3):
            return None
        (batch, heads, dim), (groups, size) = x.shape, b.shape[1:]
        fits = (
            _is_state(state, (batch, heads, dim, size), torch.float32)
            and (dt.shape, a.shape, dt_bias.shape, d.shape) == (x.shape, state.shape[1:], *[(heads, dim)] * 2)
            and b.shape == c.shape == (batch, groups, size)
            and dt.stride(2) == a.stride(1) == a.stride(2) == dt_bias.stride(1) == 0
            and heads % groups == size % _LANES == 0
        )
        return () if fits else None

    def run(self, *arguments: Tensor, dt_bias: Tensor, **_: Any) -> Any:
        state, x, dt, a, b, c, d = arguments
        step = functional.softplus(dt[..., 0] + dt_bias[:, 0].to(dt.dtype)).float()
        return self.kernel(state, x * step[..., None], (step * a[:, 0, 0]).exp(), b, c).addcmul_(x, d).to(x.dtype)

    def examples(self, random: Callable[..., Tensor]) -> Iterator[Call]:
        heads, dim, size = 4, 3, 32
        dt = random(2, heads, 1)
        dt = (dt + dt.new_tensor([-12, 0, 3, 300])[:, None]).expand(-1, -1, dim)  # so that a clamp shows
        a, (d, dt_bias) = random(heads, 1, 1).square().neg(), random(2, heads, 1).expand(-1, -1, dim)
        state, x, (b, c) = random(2, heads, dim, size), random(2, heads, dim), random(2, 2, 2, size)
        yield (state, x, dt, a.expand(-1, dim, size), b, c, d), {"dt_bias": dt_bias, "dt_softplus": True}


@dataclass
class ConvolutionStep(Substitute):
    names = ("conv1d_update",)
    kernel: ConvolutionKernel
    dtype: torch.dtype

    def form_of(
        self, x: Tensor, window: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Hashable | None:
        fits = (
            weight.ndim == 2
            and x.shape[1:] == (len(weight), 1)
            and len(weight) % _LANES == 0
            and _is_state(window, (len(x), *weight.shape), self.dtype)
            and x.dtype is weight.dtype is self.dtype
            and (bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], self.dtype))
        )
        return (bias is None, activation) if fits else None

    def run(
        self, x: Tensor, window: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Any:
        return self.kernel(window, x, weight, bias, activation is not None)

    def examples(self, random: Callable[..., Tensor]) -> Iterator[Call]:
        for has_bias, activation in itertools.product([False, True], [None, "silu", "swish"]):
            x, window, weight, bias = (random(*s).to(self.dtype) for s in [(2, 32, 1), (2, 32, 4), (32, 4), (32,)])
            yield (x, window, weight, bias if has_bias else None, activation), {}


def _is_state(state: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return state.shape == shape and state.dtype is dtype and state.is_contiguous()


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    tolerance = max(1e-4, 2 * torch.finfo(found.dtype).eps)
    rows = found.shape[:2].numel() if found.shape[-1] > 1 else len(found)  # each token or head has its own scale
    gaps, sizes = (each.float().reshape(rows, -1).norm(dim=1) for each in (found - expected, expected))
    return bool((gaps <= tolerance * sizes).all())
