"""Finds the recorded experts of a forward pass by its tokens, however its rows are chosen, padded or packed."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from infer_engines.errors import InvalidRequestError

NO_EXPERT = -1


class Record(NamedTuple):
    token_ids: Tensor  # [tokens]
    experts: Tensor  # [tokens, layers, top_k]. It may lack the last tokens, or have `NO_EXPERT` for them


class Records:
    def __init__(self, records: Sequence[Record]) -> None:
        self._experts = [record.experts for record in records]
        self._keys = [_key(record.token_ids) for record in records]
        self._next = 0

    def of_inputs(self, input_ids: Tensor, attention_mask: object, position_ids: object) -> Tensor:
        """[rows, tokens, layers, top_k], with `NO_EXPERT` where the router is free to choose."""
        if not self._experts:
            raise InvalidRequestError("routing replay has an empty batch, and so no record of this forward pass")
        input_ids, first = input_ids.cpu(), self._experts[0]
        table: Tensor = first.new_full((*input_ids.shape, *first.shape[1:]), NO_EXPERT)
        for row, columns in _sequences(input_ids, attention_mask, position_ids):
            experts = self._find(input_ids[row, columns], row)[: len(columns)]
            table[row, columns[: len(experts)]] = experts
        return table

    def _find(self, token_ids: Tensor, row: int) -> Tensor:
        """Equal samples can have different records, so the search goes on from the last match."""
        key, count = _key(token_ids), len(self._keys)
        for index in chain(range(self._next, count), range(self._next)):
            if self._keys[index].startswith(key):
                self._next = index + 1
                return self._experts[index]
        raise InvalidRequestError(
            f"routing replay has no record of row {row} of this forward pass: each row must be a prompt and its "
            "completion from the batch, or the start of one, with an attention_mask that covers just those"
        )


def _sequences(input_ids: Tensor, attention_mask: object, position_ids: object) -> Iterator[tuple[int, Tensor]]:
    """The row and the columns of each. Without a mask, transformers takes a position of 0 to start another."""
    for row in range(len(input_ids)):
        columns = torch.arange(input_ids.shape[1], device="cpu")
        parts: Sequence[Tensor] = [columns]
        if isinstance(attention_mask, Tensor) and attention_mask.shape == input_ids.shape:
            parts = [columns[attention_mask[row].cpu() != 0]]
        elif isinstance(position_ids, Tensor) and position_ids.shape == input_ids.shape:
            parts = columns.tensor_split(columns[position_ids[row].cpu() == 0])
        yield from ((row, part) for part in parts if len(part))


def _key(token_ids: Tensor) -> bytes:
    return token_ids.to("cpu", torch.int64).numpy().tobytes()
