"""Samples answers, and pads them into the tensors that a trainer needs."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.images.vision import PreparedImage
from infer_engines.protocol import InferEngine, is_engine
from infer_engines.requests import AdapterRequest, LogprobsMode, RequestConfig, RequestLike
from infer_engines.responses import Choice, FinishReason, InferResponse, TopPairs, top_pairs
from infer_engines.routing.records import NO_EXPERT
from infer_engines.sampling.sampler import MASK_IDS_PER_TOKEN
from swiftlite.rollout.inputs import as_requests, config_for_step, images_in, vision_of, with_images_read
from swiftlite.rollout.tensors import ImageExtents, ModelInputs, distinct_groups, joined, joined_inputs, row_numbers

EndReason = Literal["done", "cut", "max_turns", "context", "abort", "error"]

NO_VERSION = -1
NO_ID = -1
_MAX_MASK_ENTRIES = 1 << 28  # 2 GiB
# What pads the fields that are not padded with 0, apart from the ids.
_FILLERS = {
    "weight_versions": NO_VERSION,
    "sampling_mask": NO_ID,
    "top_token_ids": NO_ID,
    "top_logprobs": -torch.inf,
    "routed_experts": NO_EXPERT,
}
_FROM_PROMPT_ON = ("prompt_ids", "prompt_mask", "attention_mask", "routed_experts")  # so padded on the left too


@dataclass(frozen=True)
class RolloutBatch:
    """One row a sample, a prompt's samples together. Prompts are padded on the left and completions on the right."""

    prompt_ids: Tensor  # [rows, prompt]
    prompt_mask: Tensor
    completion_ids: Tensor  # [rows, completion]
    completion_mask: Tensor  # 1 where the model sampled the token, so a loss mask
    logprobs: Tensor  # 0 outside `completion_mask`
    logprobs_mode: LogprobsMode
    weight_versions: Tensor  # -1 outside `completion_mask`
    attention_mask: Tensor  # [rows, prompt + completion]: all but padding, so an environment's tokens too
    group: Tensor  # [rows]: the index of each row's prompt
    texts: list[str]  # of an episode, the model's last turn
    finish_reasons: list[FinishReason]
    messages: list[list[dict[str, Any]]] | None  # each episode's whole conversation
    model_inputs: dict[str, Tensor]  # for the trainer's forward pass over prompt + completion, such as `pixel_values`
    sampling_mask: Tensor | None = None  # [rows, completion, ids], padded with -1. A token not sampled has just itself
    top_token_ids: Tensor | None = None  # [rows, completion, top_logprobs], likeliest first and padded with -1
    top_logprobs: Tensor | None = None  # of those ids, padded with -inf
    routed_experts: Tensor | None = None  # int16, [rows, prompt + completion, layers, top_k], padded with -1
    rewards: Tensor | None = None  # [rows], NaN for a row that has none
    end_reasons: list[EndReason] | None = None  # of episodes
    errors: list[Exception | None] | None = None  # what each episode's environment raised
    # Internal: what indexing and `cat` need to know.
    pad_id: int = field(default=0, repr=False)
    image_extents: list[ImageExtents] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.group)

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Self:
        """A batch of these rows, as wide as this one."""
        rows = row_numbers(index, len(self))
        selected: dict[str, Any] = {
            name: value[rows] if isinstance(value, Tensor) else [value[row] for row in rows]
            for name, value in vars(self).items()
            if isinstance(value, Tensor | list)
        }
        return replace(self, **selected, model_inputs=_model_inputs(self).select(rows))

    @classmethod
    def cat(cls, batches: Iterable[Self]) -> Self:
        """The rows of all, padded to the widest. Rows of different batches never share a `group`."""
        parts = list(checks.many("batches", batches))
        if not parts or not all(isinstance(part, cls) for part in parts):
            raise checks.refusal("batches", "a list of one or more RolloutBatch", parts)
        parts = [part for part in parts if len(part)] or parts[:1]
        _check_alike(parts)
        first: Self = parts[0]
        prompt_width = max(part.prompt_ids.shape[1] for part in parts)
        width = prompt_width + max(part.completion_ids.shape[1] for part in parts)
        shifts = [prompt_width - part.prompt_ids.shape[1] for part in parts]
        merged: dict[str, Any] = {}
        for name, value in vars(first).items():
            values = [getattr(part, name) for part in parts]
            filler = first.pad_id if name in ("prompt_ids", "completion_ids") else _FILLERS.get(name, 0)
            if isinstance(value, Tensor) and name in _FROM_PROMPT_ON:
                merged[name] = joined(values, filler, shifts, prompt_width if name.startswith("prompt") else width)
            elif isinstance(value, Tensor):
                merged[name] = joined(values, filler)
            elif isinstance(value, list):
                merged[name] = [item for items in values for item in items]
        if first.sampling_mask is not None:
            _give_own_token(merged["sampling_mask"], merged["completion_ids"])
        merged["group"] = distinct_groups([part.group for part in parts])
        merged["model_inputs"] = joined_inputs([_model_inputs(part) for part in parts], shifts, width)
        return replace(first, **merged)

    @staticmethod
    def from_responses(
        engine: InferEngine,
        responses: Iterable[InferResponse],
        prompts: Iterable[RequestLike | Sequence[Mapping[str, Any]]] | None = None,
    ) -> "RolloutBatch":
        """A group for each response. If any has images, `prompts` are the requests that the responses answer."""
        if not is_engine(engine):
            raise checks.refusal("engine", "the engine that gave the responses", engine)
        responses = list(checks.many("responses", responses))
        config = _config_of(responses)
        images: list[list[PreparedImage]] = [[] for _ in responses]
        if prompts is not None:
            images = [*map(images_in, with_images_read(engine, as_requests(prompts)))]
        if len(images) != len(responses):
            raise InvalidRequestError(f"there are {len(images)} prompts for {len(responses)} responses")
        vision, rows = vision_of(engine), []
        for group, response in enumerate(responses):
            if vision and vision.placeholder_id in response.prompt_token_ids and not images[group]:
                raise InvalidRequestError(f"response {group} had images: pass the prompts too, for their pixels")
            rows += rows_of(response, group, images[group])
        return collate(engine, config, rows)

    def to(self, device: str | torch.device) -> Self:
        moved: dict[str, Any] = {name: v.to(device) for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **moved, model_inputs={name: v.to(device) for name, v in self.model_inputs.items()})


def _model_inputs(batch: RolloutBatch) -> ModelInputs:
    return ModelInputs(batch.model_inputs, batch.image_extents or [None] * len(batch))


def _check_alike(batches: Sequence[RolloutBatch]) -> None:
    if len(modes := {batch.logprobs_mode for batch in batches}) > 1:
        raise InvalidRequestError(f"the batches differ in logprobs_mode: {' and '.join(sorted(modes))}")
    for name in vars(batches[0]):
        if len({getattr(batch, name) is None for batch in batches}) > 1:
            raise InvalidRequestError(f"only some of the batches have {name}, so they cannot be joined")


def _config_of(responses: Sequence[InferResponse]) -> RequestConfig:
    """The settings that `collate` reads, as the choices show them."""
    kinds, top_logprobs = set(), 0
    for response in responses:
        if not isinstance(response, InferResponse):
            raise checks.refusal("a response", "an InferResponse", response)
        for choice in response.choices:
            if choice.logprobs is None:
                raise InvalidRequestError("a batch needs logprobs: sample with RequestConfig.for_rollout()")
            kinds.add((choice.logprobs.mode, choice.sampling_mask is not None, choice.routed_experts is not None))
            top_logprobs = max([top_logprobs, *map(len, top_pairs(choice.logprobs))])
    if len(kinds) > 1:
        raise InvalidRequestError(
            "the responses of a batch must agree in logprobs_mode, return_sampling_mask and return_routed_experts"
        )
    mode, masks, experts = kinds.pop() if kinds else ("temperature", False, False)
    return RequestConfig.for_rollout(
        logprobs_mode=mode, top_logprobs=top_logprobs, return_sampling_mask=masks, return_routed_experts=experts
    )


@dataclass
class Row:
    group: int
    prompt_ids: list[int]
    images: list[PreparedImage] = field(default_factory=list)  # of the prompt, then of an environment's turns
    completion_ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    # These two have a list for each completion token, which is empty where there is nothing to keep.
    sampling_mask: list[Sequence[int]] = field(default_factory=list)
    top_logprobs: list[TopPairs] = field(default_factory=list)
    routed_experts: list[Tensor] = field(default_factory=list)  # each turn's new tokens, from the prompt's first on
    text: str = ""
    finish_reason: FinishReason = "stop"
    reward: float | None = None

    def add_sampled(self, choice: Choice) -> Self:
        assert choice.token_logprobs is not None
        start = len(self.completion_ids)
        self.completion_ids += choice.token_ids
        self.mask += [1] * len(choice.token_ids)
        self.logprobs += choice.token_logprobs
        self.weight_versions += choice.weight_versions
        nothing = [()] * len(choice.token_ids)
        self.sampling_mask += choice.sampling_mask or nothing
        self.top_logprobs += top_pairs(choice.logprobs) if choice.logprobs else nothing
        for at in itertools.compress(itertools.count(start), choice.forced or ()):  # the policy did not choose these
            self.mask[at], self.logprobs[at], self.weight_versions[at] = 0, 0.0, NO_VERSION
            self.sampling_mask[at] = self.top_logprobs[at] = ()
        if choice.routed_experts:
            known = sum(map(len, self.routed_experts))
            self.routed_experts.append(torch.from_numpy(np.asarray(choice.routed_experts)[known:].copy()))
        self.text, self.finish_reason = choice.text, choice.finish_reason
        return self

    def add_given(self, token_ids: list[int]) -> None:
        self.completion_ids += token_ids
        self.mask += [0] * len(token_ids)
        self.logprobs += [0.0] * len(token_ids)
        self.weight_versions += [NO_VERSION] * len(token_ids)
        self.sampling_mask += [()] * len(token_ids)
        self.top_logprobs += [()] * len(token_ids)

    def truncate(self, length: int) -> None:
        """As if the completion had ended after this many tokens."""
        del self.completion_ids[length:], self.mask[length:], self.logprobs[length:], self.weight_versions[length:]
        del self.sampling_mask[length:], self.top_logprobs[length:]
        if self.routed_experts:
            self.routed_experts = [torch.cat(self.routed_experts)[: len(self.prompt_ids) + length - 1]]


def rows_of(response: InferResponse, group: int, images: Sequence[PreparedImage]) -> list[Row]:
    return [Row(group, response.prompt_token_ids, [*images]).add_sampled(choice) for choice in response.choices]


def collate(
    engine: InferEngine, config: RequestConfig, rows: Sequence[Row], messages: list[list[dict[str, Any]]] | None = None
) -> RolloutBatch:
    tokenizer = engine.tokenizer
    pad_id = next(token_id for token_id in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token_id is not None)
    prompt_mask = _padded([[1] * len(row.prompt_ids) for row in rows], 0, left=True)
    prompt_ids = _padded([row.prompt_ids for row in rows], pad_id, left=True)
    completion_ids = _padded([row.completion_ids for row in rows], pad_id)
    vision, input_ids = vision_of(engine), torch.cat([prompt_ids, completion_ids], dim=1)
    return RolloutBatch(
        prompt_ids=prompt_ids,
        prompt_mask=prompt_mask,
        completion_ids=completion_ids,
        completion_mask=_padded([row.mask for row in rows], 0),
        logprobs=_padded([row.logprobs for row in rows], 0.0),
        logprobs_mode=config.logprobs_mode,
        weight_versions=_padded([row.weight_versions for row in rows], NO_VERSION),
        attention_mask=torch.cat([prompt_mask, _padded([[1] * len(row.mask) for row in rows], 0)], dim=1),
        group=torch.tensor([row.group for row in rows], dtype=torch.long, device="cpu"),
        texts=[row.text for row in rows],
        finish_reasons=[row.finish_reason for row in rows],
        messages=messages,
        model_inputs=vision.model_inputs(input_ids, [row.images for row in rows]) if vision else {},
        sampling_mask=_sampling_mask(rows, completion_ids) if config.return_sampling_mask else None,
        routed_experts=_routed_experts(rows, prompt_ids, input_ids) if config.return_routed_experts else None,
        rewards=_rewards(rows),
        pad_id=pad_id,
        image_extents=[vision.extents(row.images) if vision and row.images else None for row in rows],
        **_top_logprobs(rows, config.top_logprobs) if config.top_logprobs else {},
    )


def _rewards(rows: Sequence[Row]) -> Tensor | None:
    if all(row.reward is None for row in rows):
        return None
    rewards = [torch.nan if row.reward is None else row.reward for row in rows]
    return torch.tensor(rewards, dtype=torch.float32, device="cpu")


def _sampling_mask(rows: Sequence[Row], completion_ids: Tensor) -> Tensor:
    width = max((len(ids) for row in rows for ids in row.sampling_mask), default=1)
    is_unbounded = width > 2 * MASK_IDS_PER_TOKEN  # ties can take a mask somewhat past its top_k
    if is_unbounded and completion_ids.numel() * width > _MAX_MASK_ENTRIES:
        raise InvalidRequestError(
            f"one token's sampling mask has {width} ids, and padding the others to that would take "
            f"{completion_ids.nbytes * width / 2**30:.1f} GiB: set a top_k of at most {MASK_IDS_PER_TOKEN}"
        )
    table = _padded_lists([row.sampling_mask for row in rows], width, NO_ID)
    _give_own_token(table, completion_ids)
    return table


def _give_own_token(masks: Tensor, completion_ids: Tensor) -> None:
    """To each position that was not sampled, so that normalising there gives 0 and not NaN."""
    masks[..., :1] = completion_ids[..., None].where(masks[..., :1] == NO_ID, masks[..., :1])


def _routed_experts(rows: Sequence[Row], prompt_ids: Tensor, input_ids: Tensor) -> Tensor:
    """A row's last token has none, since the engine has only sampled it."""
    sizes = next((part.shape[1:] for row in rows for part in row.routed_experts), (0, 0))
    table = torch.full((*input_ids.shape, *sizes), NO_EXPERT, dtype=torch.int16, device="cpu")
    for index, row in enumerate(rows):
        start = prompt_ids.shape[1] - len(row.prompt_ids)
        for part in row.routed_experts:
            table[index, start : start + len(part)] = part
            start += len(part)
    return table


def _top_logprobs(rows: Sequence[Row], count: int) -> dict[str, Any]:
    token_ids = [[[token_id for token_id, _ in top] for top in row.top_logprobs] for row in rows]
    logprobs = [[[logprob for _, logprob in top] for top in row.top_logprobs] for row in rows]
    return {
        "top_token_ids": _padded_lists(token_ids, count, NO_ID),
        "top_logprobs": _padded_lists(logprobs, count, -torch.inf),
    }


def _padded_lists(rows: Sequence[Sequence[Sequence[float]]], width: int, filler: float) -> Tensor:
    """[rows, tokens, width], from a list for each token."""
    sizes = _padded([[len(values) for values in row] for row in rows], 0)
    table = torch.full((*sizes.shape, width), filler, dtype=_dtype_of(filler), device="cpu")
    flat = table.new_tensor([value for row in rows for values in row for value in values])
    return table.masked_scatter_(torch.arange(width, device="cpu") < sizes[..., None], flat)


def _padded(rows: Sequence[Sequence[float]], filler: float, *, left: bool = False) -> Tensor:
    width = max(map(len, rows), default=0)
    gaps = [[filler] * (width - len(row)) for row in rows]
    table = [[*gap, *row] if left else [*row, *gap] for row, gap in zip(rows, gaps, strict=True)]
    return torch.tensor(table, dtype=_dtype_of(filler), device="cpu").view(len(rows), width)


def _dtype_of(filler: float) -> torch.dtype:
    return torch.float32 if isinstance(filler, float) else torch.long


def generate(
    engine: InferEngine,
    prompts: Iterable[RequestLike | Sequence[Mapping[str, Any]]],
    config: RequestConfig | None = None,
    *,
    step: int = 0,
    adapter_request: AdapterRequest | None = None,
) -> RolloutBatch:
    """`config.n` samples of each prompt. `config.seed` is the run's: the noise differs by seed, rank and step."""
    config = config_for_step(config, step)
    requests = with_images_read(engine, as_requests(prompts))
    responses = engine.infer(requests, config, adapter_request=adapter_request)
    rows = [row for group, each in enumerate(responses) for row in rows_of(each, group, images_in(requests[group]))]
    return collate(engine, config, rows)
