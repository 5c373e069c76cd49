"""From a batch of logits to each sample's next token, every row by its own request's settings."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol
from weakref import ref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer_engines import devices
from infer_engines.errors import EngineError
from infer_engines.sampling.batch import Batch, Launched
from infer_engines.sampling.budget import Budget
from infer_engines.sampling.constraints.grammars import Grammars
from infer_engines.sampling.constraints.matcher import Matcher
from infer_engines.sampling.counts import TokenCounts
from infer_engines.sampling.jobs import Decoding, Failure, ScoreJob, Scores, Token
from infer_engines.sampling.kernels import RULED_OUT, SamplingKernels
from infer_engines.sampling.samples import Sample
from infer_engines.sampling.settings import MIN_TEMPERATURE
from infer_engines.tokenization.vocabulary import Vocabulary

_NOT_FINITE = "the model gave NaN or infinite logits: its weights have diverged, or it overflows in this dtype"
# Top-p alone keeps most of the vocabulary where the model is unsure, and such masks would soon fill the memory.
MASK_IDS_PER_TOKEN = 1024
_SPARE_MASK_IDS = 1 << 21

Pick = tuple[int, float | None, list[tuple[int, float]]]  # an id, its logprob, and the likeliest ids with theirs


@dataclass(slots=True)
class Draw:
    """A token for each sample, which the device may not have computed yet. It keeps no reference to the logits."""

    samples: Sequence[Sample]
    token_ids: Tensor  # [samples], on the device. A row that has failed has a valid id too, for the next pass to read
    parts: list[Launched]  # for some of the rows each


class _Model(Protocol):
    """What the sampler reads of a `ModelInfo`."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def unsampleable_ids(self) -> tuple[int, ...]: ...
    @property
    def tokenizer(self) -> Any: ...


class Sampler:
    def __init__(self, info: _Model, device: torch.device, kernels: SamplingKernels | None = None) -> None:
        self._info = info
        self._vocab_size, self._unsampleable_ids = info.vocab_size, info.unsampleable_ids
        self._device, self._kernels = device, kernels or SamplingKernels()
        self._unsampleable: dict[int, Tensor | None] = {}  # by the number of logits
        self._counts: TokenCounts | None = None
        self._batches: list[tuple[slice, Batch]] = []
        self._expected: tuple[list[ref[Sample]], list[int], torch.Size] | None = None  # of the batch's next step

    def advance(self, logits: Tensor, samples: Sequence[Sample]) -> list[Token | Failure]:
        """Append a token to each sample. logits: [samples, vocab], left as they are."""
        return self.read(self.launch(logits, samples))

    @torch.inference_mode()
    def launch(self, logits: Tensor, samples: Sequence[Sample]) -> Draw:
        """Queues the device's work, and with kernels never waits for it. Each sample's last draw must be read first."""
        if len(logits) != len(samples):
            raise ValueError(f"there are {len(logits)} rows of logits for {len(samples)} samples")
        if not samples:
            return Draw(samples, logits.new_empty(0, dtype=torch.long), [])
        logits, expected, self._expected = logits.contiguous(), self._expected, None  # an error leaves no batch
        keys, lengths = [*map(ref, samples)], [len(sample.token_ids) for sample in samples]
        if expected != (keys, lengths, logits.shape):
            self._start_batch(logits, samples)
        parts = [batch.launch(logits[rows], samples[rows]) for rows, batch in self._batches]
        self._expected = keys, [length + 1 for length in lengths], logits.shape
        token_ids = torch.cat([part.token_ids for part in parts]) if len(parts) > 1 else parts[0].token_ids
        return Draw(samples, token_ids, parts)

    def read(self, draw: Draw) -> list[Token | Failure]:
        """Appends the tokens to their samples. It should wait for the draw alone: a later pass may be queued."""
        decodings = [sample.job.decoding for sample in draw.samples]
        picks = _picks([part.table.wait() for part in draw.parts], decodings)
        outputs: list[Token | Failure] = []
        ended = []
        for sample, (token_id, logprob, top) in zip(draw.samples, picks, strict=True):
            if token_id >= 0:
                reason = sample.append(token_id)
                outputs.append(Token(sample.job.id, sample.index, token_id, logprob, top, reason))
                if reason is not None:
                    ended.append(sample)
            else:
                cause = "the request's settings rule out every token" if token_id == RULED_OUT else _NOT_FINITE
                if sample.matcher and sample.matcher.error:
                    cause = f"{sample.job.decoding.constrained_by} cannot be followed further: {sample.matcher.error}"
                outputs.append(Failure(sample.job.id, EngineError(cause)))
                ended.append(sample)
        if masks := [mask for part in draw.parts if part.masks for mask in part.masks.read()]:
            rows = [row for row, decoding in enumerate(decodings) if decoding.return_sampling_mask]
            for row, mask in zip(rows, masks, strict=True):
                outputs[row] = _with_mask(outputs[row], draw.samples[row], mask)
        if ended and self._counts:
            self._counts.release(ended)
            self._expected = None
        return outputs

    def score(self, logits: Tensor, job: ScoreJob, first: int) -> Scores | Failure:
        return score(logits, job, first, self._kernels)

    def clear(self) -> None:
        """Frees what it keeps on the device for its samples, which can still go on."""
        self._counts, self._batches, self._expected = None, [], None

    def ban_unsampleable_(self, logits: Tensor) -> Tensor:
        banned = self._unsampleable_mask(logits.shape[1])
        return logits if banned is None else logits.masked_fill_(banned, -torch.inf)

    def give_matcher(self, sample: Sample) -> None:
        """A job from another process comes without its compiled grammar. It has compiled there."""
        if sample.matcher is None and (constraint := sample.job.constraint):
            grammar = constraint.compiled or self._grammars.compile(constraint.lark)
            sample.matcher = Matcher(constraint, grammar, sample.job.decoding.stop_token_ids)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._info.tokenizer, self._vocab_size)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._info.tokenizer)

    def _start_batch(self, logits: Tensor, samples: Sequence[Sample]) -> None:
        for sample in samples:
            self.give_matcher(sample)
            if sample.budget is None and sample.job.thought:
                sample.budget = Budget(sample.job.thought, self._vocabulary)
        vocab, size = logits.shape[1], self._kernels.rows_at_a_time(logits)
        if self._counts is None or self._counts.table.shape[1] != vocab:
            self._counts = TokenCounts(vocab, logits.device)
        self._counts.assign([sample for sample in samples if sample.job.decoding.penalizes])
        groups = [slice(start, start + size) for start in range(0, len(samples), size)]
        banned = self._unsampleable_mask(vocab)
        self._batches = [(rows, Batch(samples[rows], self._counts, banned, self._kernels)) for rows in groups]

    def _unsampleable_mask(self, vocab: int) -> Tensor | None:
        if vocab not in self._unsampleable:
            banned = np.arange(vocab) >= self._vocab_size
            banned[[token_id for token_id in self._unsampleable_ids if token_id < vocab]] = True
            self._unsampleable[vocab] = devices.send(banned, self._device) if banned.any() else None
        return self._unsampleable[vocab]


def _with_mask(output: Token | Failure, sample: Sample, mask: NDArray[np.int64]) -> Token | Failure:
    if isinstance(output, Failure):
        return output
    sample.mask_ids += len(mask)
    if sample.mask_ids > _SPARE_MASK_IDS + MASK_IDS_PER_TOKEN * sample.generated:
        reason = f"the sampling masks of {sample.generated} tokens have {sample.mask_ids} ids, which is too many"
        return Failure(output.job_id, EngineError(f"{reason}: set a top_k of at most {MASK_IDS_PER_TOKEN}"))
    output.sampling_mask = mask.tolist()
    return output


def report(logprobs: Tensor, chosen: Tensor, decodings: Sequence[Decoding]) -> list[Pick]:
    """For each row, the chosen id, its logprob and the likeliest ids that had any chance, as far as asked for."""
    most = min(max(decoding.top_logprobs for decoding in decodings), logprobs.shape[1])
    ids = torch.cat([chosen[:, None], logprobs.topk(most).indices], 1)
    return [*_picks([torch.stack([ids.float(), logprobs.gather(1, ids)], -1).detach().cpu()], decodings)]


def _picks(tables: Sequence[Tensor], decodings: Sequence[Decoding]) -> Iterator[Pick]:
    """tables: [some rows, 1 + top logprobs, 2] each. They are read by column, which makes no list for each row."""
    token_ids: list[int] = []
    logprobs: list[float] = []
    tops: list[list[tuple[int, float]]] = [[]] * len(decodings)  # a list each would set off a collection in each step
    for table in map(Tensor.numpy, tables):
        for row, rivals in enumerate(table[:, 1:].tolist() if table.shape[1] > 1 else (), len(token_ids)):
            wanted = rivals[: decodings[row].top_logprobs]
            tops[row] = [(int(rival), score) for rival, score in wanted if score > -math.inf]
        token_ids += table[:, 0, 0].astype(np.int64).tolist()
        logprobs += table[:, 0, 1].tolist()
    reported = [value if each.logprobs_mode else None for value, each in zip(logprobs, decodings, strict=True)]
    return zip(token_ids, reported, tops, strict=True)


def score(logits: Tensor, job: ScoreJob, first: int, kernels: SamplingKernels | None = None) -> Scores | Failure:
    """logits: [rows, vocab], those that predict the job's tokens from position `first` on."""
    targets = devices.send(job.token_ids[first : first + len(logits)], logits.device, torch.long)
    temperature, count = max(job.temperature, MIN_TEMPERATURE), min(job.top_logprobs, logits.shape[1])
    logprobs, top, ids = (kernels or SamplingKernels()).score(logits, targets, temperature, count)
    scores = Scores(job.id, logprobs.tolist())
    if count:
        rows = zip(ids.tolist(), top.tolist(), strict=True)
        scores.top_logprobs = [likeliest(zip(*row, strict=True), count) for row in rows]
    return not_finite(job.id) if any(map(math.isnan, scores.logprobs)) else scores


def likeliest(top: Iterable[tuple[int, float]], count: int) -> list[tuple[int, float]]:
    """Of ids with their logprobs, in any order, the best that have any chance."""
    return sorted((pair for pair in top if pair[1] > -math.inf), key=lambda pair: -pair[1])[:count] if count else []


def not_finite(job_id: int) -> Failure:
    return Failure(job_id, EngineError(_NOT_FINITE))
