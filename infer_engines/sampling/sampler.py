"""From a batch of logits to each sample's next token, every row by its own request's settings."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.errors import EngineError
from infer_engines.responses import FinishReason
from infer_engines.sampling import filters, gumbel
from infer_engines.sampling.extras import Processor, processors_for
from infer_engines.sampling.jobs import Decoding, Failure, GenerateJob, ScoreJob, Scores, Token

_RULED_OUT, _DIVERGED = -1, -2  # in the place of an id
_NOT_FINITE = "the model gave NaN or infinite logits: its weights have diverged, or it overflows in this dtype"
# Top-p alone keeps most of the vocabulary where the model is unsure, and such masks would soon fill the memory.
MASK_IDS_PER_TOKEN = 1024
_SPARE_MASK_IDS = 1 << 21
_CPU_LOGITS = 1 << 20  # at a time. Larger temporaries leave the cache, and cost page faults in every step


@dataclass(eq=False, slots=True)
class Sample:
    """One of a job's `n` answers."""

    job: GenerateJob
    index: int
    token_ids: list[int]  # what the decoder has read: the prompt, or a start token, then the answer so far
    generated: int = 0
    extras: list[Processor] | None = None
    mask_ids: int = 0  # in all its sampling masks so far

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        self.generated += 1
        if token_id in self.job.decoding.stop_token_ids:
            return "stop"
        return "length" if self.generated >= self.job.max_tokens else None


@dataclass(slots=True)
class Draw:
    """A token for each sample, which the device may not have computed yet. It keeps no reference to the logits."""

    samples: Sequence[Sample]
    token_ids: Tensor  # [samples], on the device. A row that has failed has a valid id too, for the next pass to read
    tables: list[devices.Download]  # of `_table`, for some of the rows each
    survivors: list[Tensor]  # [rows that want a sampling mask, vocab], likewise


class _Model(Protocol):
    """What the sampler reads of a `ModelInfo`."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def unsampleable_ids(self) -> tuple[int, ...]: ...


class Sampler:
    def __init__(self, info: _Model, device: torch.device) -> None:
        self._vocab_size = info.vocab_size
        self._unsampleable_ids = sorted(info.unsampleable_ids)
        self._unsampleable = torch.tensor(self._unsampleable_ids, dtype=torch.long, device=device)

    def advance(self, logits: Tensor, samples: Sequence[Sample]) -> list[Token | Failure]:
        """Append a token to each sample. logits: [samples, vocab], left as they are."""
        return self.read(self.launch(logits, samples))

    def launch(self, logits: Tensor, samples: Sequence[Sample]) -> Draw:
        """Queues the device's work without waiting for it. Each sample's earlier draw must have been read."""
        rows = max(_CPU_LOGITS // logits.shape[1] if logits.is_cpu else len(samples), 1)
        groups = [slice(start, start + rows) for start in range(0, len(samples), rows)]
        parts = [self._launch(logits[group].float(), samples[group]) for group in groups]
        token_ids = torch.cat([ids for ids, _, _ in parts]) if parts else logits.new_empty(0, dtype=torch.long)
        survivors = [kept for _, _, kept in parts if kept is not None]
        return Draw(samples, token_ids, [devices.Download(table) for _, table, _ in parts], survivors)

    def read(self, draw: Draw) -> list[Token | Failure]:
        """Appends the tokens to their samples. It should wait for the draw alone: a later pass may be queued."""
        decodings = [sample.job.decoding for sample in draw.samples]
        picks = _picks([row for table in draw.tables for row in table.wait().tolist()], decodings)
        outputs: list[Token | Failure] = []
        for sample, pick in zip(draw.samples, picks, strict=True):
            if pick[0] >= 0:
                outputs.append(Token(sample.job.id, sample.index, *pick, finish_reason=sample.append(pick[0])))
            else:
                reason = "the request's settings rule out every token" if pick[0] == _RULED_OUT else _NOT_FINITE
                outputs.append(Failure(sample.job.id, EngineError(reason)))
        rows = [row for row, decoding in enumerate(decodings) if decoding.return_sampling_mask]
        for row, mask in zip(rows, (ids for kept in draw.survivors for ids in _surviving_ids(kept)), strict=True):
            outputs[row] = _with_mask(outputs[row], draw.samples[row], mask)
        return outputs

    def _launch(self, logits: Tensor, samples: Sequence[Sample]) -> tuple[Tensor, Tensor, Tensor | None]:
        decodings = [sample.job.decoding for sample in samples]
        temperatures = [decoding.temperature or 1.0 for decoding in decodings]
        shaped = filters.scaled(self._restricted(logits, samples), temperatures)
        if any(map(filters.truncates, decodings)):
            shaped = filters.truncated(shaped, decodings)
        sampled = shaped.log_softmax(-1)

        chosen = self._choose(sampled, samples)
        reported = sampled if shaped is logits else _reported(logits, sampled, decodings)
        failed = sampled[:, 0].isnan() | reported[:, 0].isnan()  # a NaN fills its whole row
        marked = torch.where(failed, torch.where(logits.amax(-1).isfinite(), _RULED_OUT, _DIVERGED), chosen)
        rows = [row for row, decoding in enumerate(decodings) if decoding.return_sampling_mask]
        survivors = (sampled > -torch.inf)[filters.indices(rows, sampled)] if rows else None
        return marked.clamp(min=0), _table(reported, marked, decodings), survivors

    def ban_unsampleable_(self, logits: Tensor) -> Tensor:
        logits[:, self._vocab_size :] = -torch.inf
        return logits.index_fill_(
            1, self._unsampleable[: bisect_left(self._unsampleable_ids, logits.shape[1])], -torch.inf
        )

    def _restricted(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        """After biases, penalties and bans. The very same tensor when there are none."""
        rows = [row for row, sample in enumerate(samples) if _has_restrictions(sample)]
        if not rows and not len(self._unsampleable) and logits.shape[1] <= self._vocab_size:
            return logits
        logits = logits.clone()
        if rows:
            filters.add_bias_(logits, [sample.job.decoding for sample in samples])
        for row in rows:
            sample, job = samples[row], samples[row].job
            filters.penalize_(logits[row], job.decoding, sample.token_ids, sample.generated)
            if sample.extras is None:
                sample.extras = processors_for(job, len(sample.token_ids) - sample.generated, logits.device)
            for process in sample.extras:
                logits[row] = process(torch.tensor([sample.token_ids], device=logits.device), logits[row, None])[0]
            # An EOS that the checkpoint forces stands.
            if sample.generated < job.min_tokens and not (sample.extras and logits[row].isfinite().sum() == 1):
                logits[row].index_fill_(0, filters.indices([*job.decoding.stop_token_ids], logits), -torch.inf)
        return self.ban_unsampleable_(logits)

    @staticmethod
    def _choose(logprobs: Tensor, samples: Sequence[Sample]) -> Tensor:
        greedy = [row for row, sample in enumerate(samples) if sample.job.decoding.greedy]
        if len(greedy) == len(samples):
            return logprobs.argmax(-1)
        chosen = gumbel.draw(logprobs, [(sample.job.seed, sample.index, len(sample.token_ids)) for sample in samples])
        if greedy:
            at = filters.indices(greedy, logprobs)
            chosen[at] = logprobs[at].argmax(-1)
        return chosen.clamp_(max=logprobs.shape[1] - 1)  # a row of NaN may pick the noise's padding


def _has_restrictions(sample: Sample) -> bool:
    decoding = sample.job.decoding
    penalized = decoding.repetition_penalty != 1 or decoding.presence_penalty or decoding.frequency_penalty
    return bool(penalized or decoding.logit_bias or decoding.extras or sample.generated < sample.job.min_tokens)


def _surviving_ids(survivors: Tensor) -> Sequence[Tensor]:
    """For each row, the ids that had any chance, in order and on the CPU."""
    places, token_ids = survivors.nonzero().cpu().unbind(1)
    return torch.split(token_ids, places.bincount(minlength=len(survivors)).tolist())


def _with_mask(output: Token | Failure, sample: Sample, mask: Tensor) -> Token | Failure:
    if isinstance(output, Failure):
        return output
    sample.mask_ids += len(mask)
    if sample.mask_ids > _SPARE_MASK_IDS + MASK_IDS_PER_TOKEN * sample.generated:
        reason = f"the sampling masks of {sample.generated} tokens have {sample.mask_ids} ids, which is too many"
        return Failure(output.job_id, EngineError(f"{reason}: set a top_k of at most {MASK_IDS_PER_TOKEN}"))
    output.sampling_mask = mask.tolist()
    return output


def _reported(logits: Tensor, sampled: Tensor, decodings: Sequence[Decoding]) -> Tensor:
    """Each row's logprobs in the mode that its request asked for."""
    modes = [decoding.logprobs_mode for decoding in decodings]
    if not {"raw", "temperature"}.intersection(modes):
        return sampled
    temperatures = [d.temperature if d.logprobs_mode == "temperature" and not d.greedy else 1.0 for d in decodings]
    reported = filters.scaled(logits, temperatures).log_softmax(-1)
    if rows := [row for row, mode in enumerate(modes) if mode == "sampled"]:
        at = filters.indices(rows, logits)
        reported[at] = sampled[at]
    return reported


def report(
    logprobs: Tensor, chosen: Tensor, decodings: Sequence[Decoding]
) -> list[tuple[int, float | None, list[tuple[int, float]]]]:
    """For each row, the chosen id, its logprob and the likeliest ids that had any chance, as far as asked for."""
    return _picks(_table(logprobs, chosen, decodings).tolist(), decodings)


def _table(logprobs: Tensor, chosen: Tensor, decodings: Sequence[Decoding]) -> Tensor:
    """[rows, 1 + top logprobs, 2]: ids, each with its logprob."""
    ids = chosen[:, None]
    if most := min(max(decoding.top_logprobs for decoding in decodings), logprobs.shape[1]):
        ids = torch.cat([ids, logprobs.topk(most).indices], 1)
    # One read, since each waits for the device. float32 holds ids up to 16 million exactly.
    return torch.stack([ids.float(), logprobs.gather(1, ids.clamp(min=0)).float()], -1)


def _picks(
    table: list[list[list[float]]], decodings: Sequence[Decoding]
) -> list[tuple[int, float | None, list[tuple[int, float]]]]:
    return [
        (
            int(token_id),
            value if decoding.logprobs_mode else None,
            [(int(rival), score) for rival, score in rivals[: decoding.top_logprobs] if score > -torch.inf],
        )
        for ((token_id, value), *rivals), decoding in zip(table, decodings, strict=True)
    ]


def score(logits: Tensor, job: ScoreJob, first: int) -> Scores | Failure:
    """logits: [rows, vocab], those that predict the job's tokens from position `first` on."""
    targets = filters.indices(job.token_ids[first : first + len(logits)], logits)
    logprobs = filters.scaled(logits.float(), [job.temperature]).log_softmax(-1)
    scores = Scores(job.id, logprobs.gather(1, targets[:, None])[:, 0].tolist())
    if job.top_logprobs:
        best = logprobs.topk(min(job.top_logprobs, logprobs.shape[1]))
        rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        scores.top_logprobs = [likeliest(zip(*row, strict=True), job.top_logprobs) for row in rows]
    return not_finite(job.id) if any(map(math.isnan, scores.logprobs)) else scores


def likeliest(top: Iterable[tuple[int, float]], count: int) -> list[tuple[int, float]]:
    """Of ids with their logprobs, in any order, the best that have any chance."""
    return sorted((pair for pair in top if pair[1] > -math.inf), key=lambda pair: -pair[1])[:count] if count else []


def not_finite(job_id: int) -> Failure:
    return Failure(job_id, EngineError(_NOT_FINITE))
