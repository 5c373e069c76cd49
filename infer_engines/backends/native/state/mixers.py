"""Splits a packed row at each mixer, which runs transformers' own code on its own kind of cache, and joins the results.

A recurrent mixer runs once for all the sequences that decode, and once for each prefill chunk. An unpaged one runs once
for each span.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.native.scheduler import Span
from infer_engines.backends.native.state.cache import StateCache
from infer_engines.backends.native.state.layout import Mixer, StateLayout, set_tensor_, tensor_at

Forward = Callable[..., Any]
Select = Callable[[Tensor, int], Tensor]  # the dimension is that of the batch of one, and the tokens come next

_current: ContextVar["StateBatch | None"] = ContextVar("state_batch", default=None)


@dataclass(frozen=True)
class PerSpan:
    """Travels through the model in the place of a value that has another shape for each span, such as a mask."""

    values: list[Any]


def keep_own_attention_(view: Any, layout: StateLayout) -> None:
    for mixer in layout.unpaged:
        for module in view.get_submodule(mixer.path).modules():
            if "config" in vars(module):
                module.config = layout.config


def split_at_mixers_(view: Any, layout: StateLayout) -> None:
    for mixers, run in ((layout.recurrent, StateBatch.run_recurrent), (layout.unpaged, StateBatch.run_unpaged)):
        for mixer in mixers:
            module = view.get_submodule(mixer.path)
            own = copy.copy(module).forward  # a `forward` that referred to its own module would be a cycle
            vars(module)["forward"] = partial(_run_in_current_batch, run, mixer, own)


def _run_in_current_batch(run: Forward, mixer: Mixer, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("paged_attention", None)
    return run(_current.get(), mixer, forward, args, kwargs)


def mask_arguments() -> dict[str, Any]:
    """What the model takes for a mask in the current batch, if there is one."""
    return {} if (batch := _current.get()) is None else {"attention_mask": batch.masks()}


def decodes(span: Span) -> bool:
    return span.start == span.end - 1 > 0


class StateBatch:
    """The states of one forward pass. Those that decode must be in the first `rows` rows of the pool, and no others."""

    def __init__(self, states: StateCache, spans: Sequence[Span], rows: int, *, for_graph: bool = False) -> None:
        self._states, self._layout, self._spans, self._rows = states, states.layout, spans, rows
        *self._offsets, self._tokens = accumulate((span.end - span.start for span in spans), initial=0)
        self._chunks = [index for index, span in enumerate(spans) if not decodes(span)]
        # A spare row of a graph takes any token. It may hold NaN, so a spare token reads the first token's row.
        token_of_row, output_of_token, outputs = [0] * rows, [], rows
        for span, offset in zip(spans, self._offsets, strict=True):
            if decodes(span):
                token_of_row[row := states.row_of(span.state)] = offset
                output_of_token.append(row)
            else:
                output_of_token += range(outputs, outputs := outputs + span.end - span.start)
        if for_graph:
            self._tokens = rows
            output_of_token += (output_of_token[:1] or [0]) * (rows - len(spans))
        indices = devices.send(token_of_row + output_of_token, states.device, torch.int64)
        if for_graph:
            indices = states.graph_indices.view(-1)[: len(indices)].copy_(indices)
        self._token_of_row, self._output_of_token = indices[:rows], indices[rows:]

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def masks(self) -> dict[str, PerSpan | None] | None:
        """By layer type, as `generate` prepares them. The model hands each to the layers that it is for."""
        if not self._layout.unpaged:
            return None
        from transformers.masking_utils import create_masks_for_generate

        masks = []
        for span in self._spans:
            positions = torch.arange(span.start, span.end, device=self._states.device)[None]
            embeddings = positions[..., None].to(self._layout.dtype)  # for their length, dtype and device
            masks.append(create_masks_for_generate(self._layout.config, embeddings, None, span.state.cache, positions))
        return {kind: _per_span([each[kind] for each in masks]) for kind in masks[0]}

    def run_recurrent(self, mixer: Mixer, forward: Forward, args: Any, kwargs: Any) -> Any:
        results = []
        if self._rows:
            call = self._bind(mixer, forward, args, kwargs, self._select_decoding, None)
            results.append(self._on_rows(mixer, call, slice(self._rows), is_new=False))
        for index in self._chunks:
            span = self._spans[index]
            row, length = self._states.row_of(span.state), 1 if mixer.by_token else span.end - span.start
            for start in range(span.start, span.end, length):
                select = _select_tokens(self._offsets[index] + start - span.start, length)
                call = self._bind(mixer, forward, args, kwargs, select, index)
                results.append(self._on_rows(mixer, call, slice(row, row + 1), is_new=start == 0))
        outputs = [_first(result).flatten(0, 1) for result in results]
        output = (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self._output_of_token)[None]
        return (output, *[None] * len(results[0][1:])) if isinstance(results[0], tuple) else output

    def run_unpaged(self, mixer: Mixer, forward: Forward, args: Any, kwargs: Any) -> Any:
        results = [
            self._bind(mixer, forward, args, kwargs, _select_tokens(offset, span.end - span.start), index)(
                span.state.cache
            )
            for index, (span, offset) in enumerate(zip(self._spans, self._offsets, strict=True))
        ]
        output = torch.cat([_first(result) for result in results], 1)
        if not isinstance(results[0], tuple):
            return output
        _, *others = zip(*results, strict=True)  # such as an indexer's choice, which a later layer may reuse
        return output, *(_per_span([*values]) for values in others)

    def _on_rows(self, mixer: Mixer, call: Callable[[Any], Any], rows: slice, *, is_new: bool) -> Any:
        """A new sequence gets empty layers and not zeros, since a mixer may start from something else."""
        views = {key: self._states.pool[key][rows] for key in mixer.tensors}
        cache = copy.copy(self._layout.empty if is_new else self._layout.filled)
        cache.layers = [*cache.layers]
        for index in mixer.layers:
            cache.layers[index] = (copy.deepcopy if is_new else copy.copy)(cache.layers[index])
        for (index, place), view in () if is_new else views.items():
            set_tensor_(cache.layers[index], place, view)
        result = call(cache)
        for (index, place), view in views.items():
            if (tensor := tensor_at(cache.layers[index], place)) is not view:
                view.copy_(tensor.view(view.shape))
        return result

    def _bind(
        self, mixer: Mixer, forward: Forward, args: Any, kwargs: Any, select: Select, span: int | None
    ) -> Callable[[Any], Any]:
        """The mixer's call on some of the tokens, as a function of the cache."""

        def narrow(value: Any) -> Any:
            if isinstance(value, Tensor):
                sizes = [*zip(value.shape, value.shape[1:], strict=False)]
                return select(value, sizes.index((1, self._tokens))) if (1, self._tokens) in sizes else value
            if type(value) in (tuple, list):
                return type(value)(map(narrow, value))
            if type(value) is dict:
                return {name: narrow(each) for name, each in value.items()}
            return value.values[span] if isinstance(value, PerSpan) and span is not None else value

        def call(cache: Any) -> Any:
            positional, named = narrow([*args]), narrow(kwargs)
            (positional if isinstance(mixer.argument, int) else named)[mixer.argument] = cache
            return forward(*positional, **named)

        return call

    def _select_decoding(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.squeeze(dim).index_select(dim, self._token_of_row).unsqueeze(dim + 1)


def _select_tokens(offset: int, length: int) -> Select:
    return lambda tensor, dim: tensor.narrow(dim + 1, offset, length)


def _first(result: Any) -> Tensor:
    output: Tensor = result[0] if isinstance(result, tuple) else result
    return output


def _per_span(values: list[Any]) -> PerSpan | None:
    return None if all(value is None for value in values) else PerSpan(values)
