"""Routing replay in GRPO: each row's record travels in TRL's batch, through its shuffling and splitting."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from infer_engines.errors import EngineError
from infer_engines.responses import InferResponse
from infer_engines.routing.records import Record
from infer_engines.routing.replay import layers_to_replay, replaying

_KEY = "routed_experts"


class _Turn(NamedTuple):
    prompt: list[int]
    answer: list[int]
    experts: Tensor


class RoutingReplay:
    def __init__(self, trainer: Any) -> None:
        layers_to_replay(trainer.model)  # refuses a dense model before training starts
        self._trainer = trainer
        self._turns: list[list[_Turn]] | None = None  # of each call in the rollout that is under way
        self._records: list[Record] | None = None  # of a rollout, until its batch is made
        self._policy: object = None

    def methods(self) -> dict[str, Callable[..., Any]]:
        """To set on the trainer, so that they are also around a subclass's own."""
        wrappers = {
            "_generate": self._generate,
            "_generate_and_score_completions": self._make_batch,
            "_get_per_token_logps_and_entropies": self._logprobs,
            "compute_loss": self._loss,
        }
        return {name: partial(wrapper, getattr(self._trainer, name)) for name, wrapper in wrappers.items()}

    def note(self, responses: Sequence[InferResponse]) -> None:
        if self._turns is not None:
            self._turns.append([*map(_turn_of, responses)])

    def _generate(self, generate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._turns = []
        try:
            prompts, completions, *_ = result = generate(*arguments, **options)
            self._records = _records_of([[*a, *b] for a, b in zip(prompts, completions, strict=True)], self._turns)
            return result
        finally:
            self._turns = None

    def _make_batch(self, make: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._policy = _adapters_in_use(self._trainer.model)
        try:
            return make(*arguments, **options) | {_KEY: self._records}
        finally:
            self._records = None

    def _logprobs(self, compute: Callable[..., Any], model: nn.Module, *arguments: Any, **options: Any) -> Any:
        """Replays the old logprobs. The reference model, which may be this one with another adapter, routes freely."""
        if self._records is None or model is not self._trainer.model or _adapters_in_use(model) != self._policy:
            return compute(model, *arguments, **options)
        with replaying(model, self._records):
            return compute(model, *arguments, **options)

    def _loss(self, compute: Callable[..., Any], model: nn.Module, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if inputs.get(_KEY) is None:
            raise EngineError("this batch was sampled before attach, so it has no routing to replay")
        with replaying(model, inputs[_KEY]):
            return compute(model, inputs, *arguments, **options)


def _turn_of(response: InferResponse) -> _Turn:
    [choice] = response.choices
    return _Turn(response.prompt_token_ids, choice.token_ids, torch.from_numpy(np.array(choice.routed_experts)))


def _records_of(rows: list[list[int]], calls: list[list[_Turn]]) -> list[Record]:
    """A tool loop asks again for some of the rows, in their order. Each token has the experts of its first pass."""
    records = [Record(torch.tensor(row, device="cpu"), torch.empty(0, dtype=torch.int16)) for row in rows]
    for turns in calls:
        remaining = iter(enumerate(rows))
        for turn in turns:
            tokens = turn.prompt + turn.answer
            for index, row in remaining:
                known = len(records[index].experts)
                # TRL may cut the last answer short.
                if known < len(turn.prompt) <= len(row) and row[: len(tokens)] == tokens[: len(row)]:
                    experts = torch.cat([records[index].experts, turn.experts[known : len(row)]])
                    records[index] = records[index]._replace(experts=experts)
                    break
    if any(len(record.experts) < len(record.token_ids) - 1 for record in records):
        raise EngineError("the trainer has changed the tokens of a rollout, so their routing cannot be replayed")
    return records


def _adapters_in_use(model: nn.Module) -> object:
    layers = (each for each in model.modules() if "_disable_adapters" in vars(each))
    return [(layer.disable_adapters, [*layer.active_adapters]) for layer in layers]  # type: ignore[misc]
