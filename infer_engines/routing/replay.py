"""A context in which each forward pass of a model looks up its tokens' records, and uses those experts."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from transformers import PreTrainedModel

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.routing.forcing import ForcedRouter, forcing
from infer_engines.routing.layers import MoeLayer, moe_layers
from infer_engines.routing.recomputation import ForwardPass
from infer_engines.routing.records import Record, Records
from infer_engines.weights.modules import unwrap

_replaying: WeakSet[nn.Module] = WeakSet()


def layers_to_replay(model: nn.Module) -> list[MoeLayer]:
    refusal = f"routing replay cannot serve {type(unwrap(model)).__name__}"
    if any("_orig_mod" in each._modules or vars(each).get("_compiled_call_impl") for each in model.modules()):
        raise UnsupportedError(f"{refusal}: code from torch.compile does not run new hooks, so leave it uncompiled")
    try:
        return moe_layers(model)
    except UnsupportedError as reason:
        raise UnsupportedError(f"{refusal}: {reason}") from None


@contextlib.contextmanager
def replaying(model: nn.Module, records: Sequence[Record]) -> Iterator[None]:
    replay = _Replay(model, Records(records))
    if replay.decoder in _replaying:
        raise InvalidRequestError("this model is already replaying a batch's routing: leave that context first")
    with contextlib.ExitStack() as undo:
        _replaying.add(replay.decoder)
        undo.callback(_replaying.remove, replay.decoder)
        undo.callback(replay.forcing.close)
        for module in replay.callers:
            undo.enter_context(module.register_forward_pre_hook(replay.before, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(replay.after, always_call=True))
        yield


class _Replay:
    """The ids come from the outermost module that is called with them, as the decoder may get only embeddings."""

    def __init__(self, model: nn.Module, records: Records) -> None:
        self._layers, self._records = layers_to_replay(model), records
        ends = {self._layers[0].experts, self._layers[-1].experts}
        owners = [each for each in model.modules() if isinstance(each, PreTrainedModel) and ends <= {*each.modules()}]
        self.callers: list[nn.Module] = [*dict.fromkeys([model, *owners])]
        self.decoder = self.callers[-1]
        self.forcing = contextlib.ExitStack()
        self._inputs: tuple[nn.Module, dict[str, Any]] | None = None
        self._pass: tuple[ForwardPass, list[ForcedRouter], Any] | None = None

    def before(self, module: nn.Module, args: Sequence[object], kwargs: dict[str, Any]) -> None:
        if getattr(module, "_is_replica", False):
            raise UnsupportedError("routing replay cannot serve DataParallel: use DistributedDataParallel")
        if module not in self.callers:  # an engine that shares the model copies its hooks
            return
        inputs = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        if self._inputs is None and isinstance(inputs.get("input_ids"), Tensor):
            self._inputs = module, inputs
        if module is self.decoder:
            self._begin()

    def after(self, module: nn.Module, args: object, output: object) -> None:
        """`output` is None if the module has raised."""
        if self._inputs and self._inputs[0] is module:
            self._inputs = None
        if module is self.decoder and self._pass:
            (forward, routers, force), self._pass = self._pass, None
            self.forcing.close()
            if output is not None:
                for router in routers:
                    router.check()
                forward.during_backward(output, force)

    def _begin(self) -> None:
        if self._inputs is None:
            raise InvalidRequestError("routing replay finds a row's record by its tokens: give the model input_ids")
        inputs = self._inputs[1]
        experts = self._records.of_inputs(inputs["input_ids"], inputs.get("attention_mask"), inputs.get("position_ids"))
        if experts.shape[2] != len(self._layers):
            raise InvalidRequestError(
                f"the experts were recorded for another model: this one has {len(self._layers)} MoE layers, and the "
                f"record has {experts.shape[2]}"
            )
        force = partial(forcing, self._layers, experts.to(inputs["input_ids"].device), int(experts.max()))
        self._pass = ForwardPass(), self.forcing.enter_context(force()), force
