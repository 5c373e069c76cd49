"""Records the experts that an MoE chooses, for `return_routed_experts`.

Every pass ends by copying its choices to one buffer on the device, so no graph depends on who asks for them. Only those
of sequences that ask go on to the host, where they are kept by cache slot for forks and prefix-cache hits. The
host gets them when it reads the pass, by which time the scheduler may have given the slots to others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from infer_engines import devices
from infer_engines.backends.native import scheduler
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache
from infer_engines.backends.native.runner import inference_on
from infer_engines.errors import EngineError, UnsupportedError
from infer_engines.models.local import LocalModel
from infer_engines.routing.layers import TOPK, MoeLayer, RouterMode, indices_among, moe_layers
from infer_engines.routing.records import NO_EXPERT
from infer_engines.sampling.jobs import Routing

_PROBE_TOKENS = 3


@dataclass(slots=True)
class PassRouting:
    """The choices of one pass, and their places in the cache as it was then."""

    chosen: devices.Download  # [slots, layers, top_k]
    slots: list[int]
    reported: dict[scheduler.Sequence, list[int]]  # the slots that go with the token that each draws
    copies: list[tuple[int, int]]  # of blocks, before the pass
    num_blocks: int

    def reporting(self, spans: Sequence[scheduler.Span]) -> "PassRouting":
        """For some of its tokens that decode, in a pass that has several of each sequence."""
        return replace(self, reported={span.sequence: _slots(span.sequence, span.start, span.end) for span in spans})


class RoutingRecorder:
    def __init__(self, model: LocalModel, cache: KVCache, max_tokens: int) -> None:
        """Raises `UnsupportedError` for a model whose choices it cannot see."""
        self._cache = cache
        self._reads_topk, top_k = _probe(model)
        self._sizes = len(self._reads_topk), top_k
        self._watch = _RouterWatch()
        self._chosen: list[Tensor | None] = []  # by each layer so far in this pass
        rows = 2 * max_tokens  # a graph pads its batch
        self._latest = torch.zeros(rows, *self._sizes, dtype=torch.int64, device=model.device)
        self._blocks = np.empty((0, BLOCK_SIZE, *self._sizes), np.int16)
        self._copies: list[tuple[int, int]] = []

    def use_in_(self, view: Any) -> None:
        """After the kernels, since a module with a hook is not fused."""
        for layer, reads_topk in zip(moe_layers(view), self._reads_topk, strict=True):
            if reads_topk:
                layer.router.register_forward_pre_hook(self._watch.enter)
                layer.experts.register_forward_pre_hook(self._note_topk)
            else:
                layer.experts.register_forward_pre_hook(self._note_indices, with_kwargs=True)
        view.register_forward_hook(self._end_pass, always_call=True)

    def begin(self, step: scheduler.Step) -> None:
        self._copies = [*step.copies]  # for its first pass that has a sequence that asks

    def download(self, spans: Sequence[scheduler.Span]) -> PassRouting | None:
        """Right after the launch of their pass."""
        rows: list[int] = []
        slots: list[int] = []
        reported: dict[scheduler.Sequence, list[int]] = {}
        row = 0
        for span in spans:
            sequence, start, end = span.sequence, span.start, span.end
            if sequence.job.wants_routing:
                rows += range(row, row + end - start)
                slots += _slots(sequence, start, end)
                if span.logits_from < end:
                    first = 0 if end == len(sequence.job.token_ids) else end - 1
                    reported |= dict.fromkeys((sequence, *span.forks), _slots(sequence, first, end))
            row += end - start
        if not rows:
            return None
        chosen = devices.Download(self._latest[devices.send(rows, self._latest.device)].short())
        copies, self._copies = self._copies, []
        return PassRouting(chosen, slots, reported, copies, self._cache.num_blocks)

    def store(self, routing: PassRouting) -> None:
        """Each pass in turn."""
        if len(self._blocks) != routing.num_blocks:  # a cache of another size is an empty one
            self._blocks = np.empty((routing.num_blocks, *self._blocks.shape[1:]), np.int16)
        if routing.copies:
            sources, targets = np.array(routing.copies).T
            self._blocks[targets] = self._blocks[sources]
        chosen = routing.chosen.wait().numpy()
        if chosen.min() == NO_EXPERT:
            raise EngineError("the model's MoE layers did not run as they did at load, so their experts are not known")
        self._blocks.reshape(-1, *self._sizes)[routing.slots] = chosen

    def routing_of(self, routing: PassRouting, sequence: scheduler.Sequence) -> Routing:
        """For its token of the pass that was stored last. So a later preemption cannot change what is reported."""
        return Routing(self._blocks.reshape(-1, *self._sizes)[routing.reported[sequence]].tobytes(), *self._sizes)

    def _note_indices(self, experts: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> None:
        self._chosen.append(indices_among(args, kwargs))

    def _note_topk(self, experts: nn.Module, args: object) -> None:
        self._chosen.append(self._watch.take())

    def _end_pass(self, view: nn.Module, args: object, output: object) -> None:
        self._watch.leave()
        chosen, self._chosen = [each for each in self._chosen if each is not None], []
        if output is not None and len(chosen) == len(self._reads_topk) and len({each.shape for each in chosen}) == 1:
            torch.stack(chosen, 1, out=self._latest[: len(chosen[0])])
        else:
            self._latest.fill_(NO_EXPERT)


class _RouterWatch(RouterMode):
    """Sees the last `topk` before a layer's experts. It slows a router down, so it is only for those that need it."""

    _indices: Tensor | None = None

    def take(self) -> Tensor | None:
        self.leave()
        indices, self._indices = self._indices, None
        return None if indices is None else indices.flatten(0, -2)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in TOPK:
            self._indices = result.indices
        return result


def _probe(model: LocalModel) -> tuple[list[bool], int]:
    """For each layer, whether its experts get anything else than its router's own choices. Also their number."""
    view, watch = model.view(), _RouterWatch()
    layers = moe_layers(view)
    calls: list[tuple[nn.Module, Tensor | None, Tensor | None]] = []

    def note(experts: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> None:
        calls.append((experts, watch.take(), indices_among(args, kwargs)))

    for layer in layers:
        layer.router.register_forward_pre_hook(watch.enter)
        layer.experts.register_forward_pre_hook(note, with_kwargs=True)
    view.register_forward_hook(watch.leave, always_call=True)
    with inference_on(model.device):
        input_ids = torch.zeros(1, _PROBE_TOKENS, dtype=torch.long, device=model.device)
        view(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False)
    if [experts for experts, _, _ in calls] != [layer.experts for layer in layers]:
        raise UnsupportedError("its MoE layers do not each run once in a forward pass, in their order")
    found = [_choices_of(layer, *call[1:]) for layer, call in zip(layers, calls, strict=True)]
    if len(sizes := {top_k for _, top_k in found}) > 1:
        raise UnsupportedError("its MoE layers choose different numbers of experts")
    return [reads_topk for reads_topk, _ in found], sizes.pop()


def _choices_of(layer: MoeLayer, from_topk: Tensor | None, passed: Tensor | None) -> tuple[bool, int]:
    reads_topk = from_topk is not None and (passed is None or passed.data_ptr() != from_topk.data_ptr())
    chosen = from_topk if reads_topk else passed
    if chosen is None or chosen.shape[:-1] != (_PROBE_TOKENS,):
        raise UnsupportedError(f"{layer.path} does not choose experts for each token")
    return reads_topk, chosen.shape[-1]


def _slots(sequence: scheduler.Sequence, start: int, end: int) -> list[int]:
    return [sequence.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(start, end)]
