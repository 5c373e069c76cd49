"""Makes routers choose given experts, by answering their call of `topk`.

All else in a router runs as it is written. So the weights have its own normalisation, scale and gradient, with no code
for any one architecture.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.routing.layers import TOPK, MoeLayer, RouterMode, indices_among
from infer_engines.routing.records import NO_EXPERT
from infer_engines.weights.modules import peel

_MASKED_FILL = (torch.masked_fill, Tensor.masked_fill)


class ForcedRouter(RouterMode):
    """It is active from the call of a layer's router to that of its experts, since some layers choose in between.

    An engine that shares the model copies its hooks, so each hook checks whose it is.
    """

    def __init__(self, layer: MoeLayer, recorded: Tensor, largest: int, applies: Callable[[], bool]) -> None:
        super().__init__()
        self.router = peel(layer.router).plain  # inside any wrapper that would recompute it
        self._layer, self._applies = layer, applies
        self._recorded, self._largest = recorded, largest  # [rows, tokens, top_k], and a bound on its values
        self._masking: tuple[Tensor, Tensor] | None = None  # the last result of `masked_fill`, and its input
        self._answers = 0
        self._calls: list[Tensor | None] = []  # the indices of each call of the experts

    def before_router(self, module: nn.Module, args: object) -> None:
        if module is self.router and self._applies():
            self.enter()

    def before_experts(self, module: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> None:
        if module is self._layer.experts:
            self.leave()
            self._masking = None
            self._calls.append(indices_among(args, kwargs))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _MASKED_FILL and args:
            self._masking = result, args[0]
        elif function in TOPK and args and self._is_over_experts(args[0], result.indices):
            return self._answer(args[0], result.indices)
        return result

    def check(self) -> None:
        """After a forward pass, raises unless it has used the recorded experts."""
        name = f"{self._layer.path} ({type(self.router).__name__})"
        if len(self._calls) != 1:
            raise UnsupportedError(f"routing replay needs {name} to run once in a pass, not {len(self._calls)} times")
        if self._answers == 1:
            return
        has_table = any(not each.is_floating_point() for each in (*self.router.buffers(), *self.router.parameters()))
        if self._answers or not has_table or (chosen := self._calls[0]) is None:
            raise UnsupportedError(
                f"routing replay cannot serve {name}, which does not choose each token's experts with one topk"
            )
        recorded = self._recorded.to(chosen).flatten(0, 1)
        if chosen.shape != recorded.shape or not ((chosen == recorded) | (recorded == NO_EXPERT)).all():
            raise UnsupportedError(
                f"routing replay cannot serve {name}, which looks its experts up in a table that has others than "
                "the recorded ones"
            )

    def _is_over_experts(self, scores: Tensor, chosen: Tensor) -> bool:
        """Some routers first choose among groups of experts, and within each group."""
        rows, tokens, _ = self._recorded.shape
        is_by_token = scores.shape[:-1] == chosen.shape[:-1] and scores.shape[:-1] in ((rows * tokens,), (rows, tokens))
        return is_by_token and scores.shape[-1] >= self._layer.num_experts

    def _answer(self, scores: Tensor, own: Tensor) -> Any:
        if own.shape[-1] != self._recorded.shape[-1] or self._largest >= scores.shape[-1]:
            raise InvalidRequestError(
                f"the experts were recorded for another model: {self._layer.path} chooses {own.shape[-1]} of "
                f"{scores.shape[-1]}, and the record has {self._recorded.shape[-1]} of at least {self._largest + 1}"
            )
        self._answers += 1
        recorded = self._recorded.to(own).reshape(own.shape)
        indices = torch.where(recorded == NO_EXPERT, own, recorded)
        if self._masking and self._masking[0] is scores:  # a recorded expert's group may have lost, and been masked
            scores = self._masking[1]
        return torch.return_types.topk((scores.gather(-1, indices), indices))


@contextlib.contextmanager
def forcing(
    layers: Sequence[MoeLayer], experts: Tensor, largest: int, applies: Callable[[], bool] = lambda: True
) -> Iterator[list[ForcedRouter]]:
    """`experts` is [rows, tokens, layers, top_k], and none is above `largest`."""
    routers = [ForcedRouter(layer, experts[:, :, index], largest, applies) for index, layer in enumerate(layers)]
    with contextlib.ExitStack() as undo:
        for layer, forced in zip(layers, routers, strict=True):
            undo.callback(forced.leave)
            undo.enter_context(forced.router.register_forward_pre_hook(forced.before_router))
            hook = layer.experts.register_forward_pre_hook(forced.before_experts, with_kwargs=True, prepend=True)
            undo.enter_context(hook)
        yield routers
