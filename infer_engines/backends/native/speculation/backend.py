"""The native backend with a draft model.

A round drafts a few tokens for each sequence, and computes the logits after all of them in one pass. Each step then
samples one position from those logits as it would from its own pass, for the sequences whose drafts have been right.
"""

from dataclasses import replace
from time import perf_counter

from infer_engines.backends.base import ModelInfo, Output
from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.backend import NativeBackend, Pass
from infer_engines.backends.native.graphs.runner import StepLimits
from infer_engines.backends.native.scheduler import MAX_SCORED_TOKENS, Step
from infer_engines.backends.native.speculation.drafts import Draft
from infer_engines.backends.native.speculation.policy import DraftPolicy
from infer_engines.backends.native.speculation.rounds import Round, only_decodes
from infer_engines.backends.native.startup.kernel_selection import KernelSelection
from infer_engines.backends.native.startup.memory import CacheBudget
from infer_engines.logs import logger
from infer_engines.models.local import LocalModel
from infer_engines.protocol import EngineStats
from infer_engines.sampling.sampler import Sampler

_GRAPH_ROWS = 256  # that a verifying pass may have in a graph, however few sequences run
_UNPADDED_DRAFTS = 6  # a draft has so few bytes to read that each row of padding slows it


class SpeculativeBackend(NativeBackend):
    def __init__(
        self,
        model: LocalModel,
        info: ModelInfo,
        cache: KVCache,
        budget: CacheBudget,
        kernels: KernelSelection,
        limits: StepLimits,
        *,
        overlap: bool,
        draft: Draft,
        most_drafts: int,
    ) -> None:
        sequences, tokens = limits.max_num_seqs, limits.max_batch_tokens
        rows = min(sequences * (most_drafts + 1), tokens, MAX_SCORED_TOKENS)  # each has logits, as in scoring
        limits = limits._replace(max_num_seqs=max(sequences, min(rows, _GRAPH_ROWS)))
        draft.use_cache(cache, limits._replace(unpadded=_UNPADDED_DRAFTS))
        super().__init__(model, info, cache, budget, kernels, limits, overlap=overlap, draft=draft)
        self.policy = DraftPolicy(most_drafts, rows)
        self._draft = draft
        self._draft_sampler = Sampler(info, model.device, kernels.sampling)
        self._round: Round | None = None
        self._launched = 0, False  # the tokens of the last pass, and whether all its spans had just one
        self._draft_seconds = self._verify_seconds = 0.0  # of the round
        self._draft_tokens = self._accepted_tokens = 0
        self._reported: set[type] = set()  # the text of an error may differ each time

    def drain(self) -> list[Output]:
        self._end_round()  # its logits would outlive an update
        return super().drain()

    def cancel(self, job_id: int, index: int | None = None) -> None:
        super().cancel(job_id, index)
        if not self._sequences:
            self._end_round()

    def stats(self) -> EngineStats:
        return replace(super().stats(), draft_tokens=self._draft_tokens, accepted_tokens=self._accepted_tokens)

    def shrink_cache(self) -> None:
        self._end_round()
        super().shrink_cache()

    def close(self) -> None:
        self._end_round()
        super().close()

    def _advance(self) -> list[Output]:
        if self._round:
            return self._verify_next(self._round)
        if not (depth := self.policy.depth(len(self.scheduler.running))):
            return self._advance_without_drafts()
        if self._unread:  # a draft needs the last token on the host, and the engine must see if its text ends a sample
            return self._read()
        step = self.scheduler.schedule()
        if only_decodes(step) and (begun := self._begin_round(step, depth)):
            return self._verify_next(begun)
        started = perf_counter()
        outputs = self._sample(self._execute(step)) + self._read()
        self._note_step(self._launched, perf_counter() - started)
        return outputs

    def _advance_without_drafts(self) -> list[Output]:
        """With overlap, its time is that of the pass which it waits for."""
        started, awaited = perf_counter(), self._launched if self._unread else (0, False)
        outputs = super()._advance()
        self._note_step(awaited if self._overlap else self._launched, perf_counter() - started)
        return outputs

    def _execute(self, step: Step) -> list[Pass]:
        self._launched = step.tokens, step.tokens == len(step.spans)
        return super()._execute(step)

    def _note_step(self, launched: tuple[int, bool], seconds: float) -> None:
        tokens, is_decoding = launched
        if tokens:
            self.policy.note_step(tokens, seconds, is_decoding=is_decoding)

    def _begin_round(self, step: Step, depth: int) -> Round | None:
        """None if the step must run without drafts. That fails only those whom plain decoding would fail."""
        depth = min(depth, self.policy.most_rows // len(step.spans) - 1)  # some may have been admitted since
        started, begun = perf_counter(), Round(self.scheduler, step, depth, self._draft.max_model_len)
        self._verify_seconds = perf_counter() - started
        misses = len(begun.drafting)  # if it fails
        try:
            if not (begun.drafting and self._draft.prepare(begun.drafting, self.policy)):
                misses = 0
            elif self._draft_and_execute(begun):
                self._round = begun
                self._draft_tokens += begun.drafts
                return begun
        except BaseException as error:
            if type(error) not in self._reported:
                self._reported.add(type(error))
                logger.warning("A step ran without its drafts, which failed: %s: %s", type(error).__name__, str(error))
        finally:
            self._draft_sampler.clear()
        self.policy.note_drafts(misses, right=0)
        begun.release()
        return None

    def _draft_and_execute(self, begun: Round) -> bool:
        """False if any logits are NaN, since attention can carry that from a wrong draft to the tokens before it."""
        started = perf_counter()
        begun.draft(self._draft, self._draft_sampler)
        drafted = perf_counter()
        passes = self._execute(begun.verifying_step())
        for each in passes:
            if each.error is not None:
                raise each.error
            if each.logits is None or each.logits[:, 0].isnan().any():
                return False
        begun.take(passes)
        self._draft_seconds = (drafted - started) / begun.draft_passes
        self._verify_seconds += perf_counter() - drafted
        return True

    def _verify_next(self, current: Round) -> list[Output]:
        started = perf_counter()
        outputs = self._sample([*current.next_passes()]) + self._read()
        checked, right = current.compare()
        self._accepted_tokens += right
        self.policy.note_drafts(checked, right)
        self._verify_seconds += perf_counter() - started
        if current.is_over:
            rows = current.sequences + current.drafts
            self.policy.note_round(current.sequences, self._draft_seconds, rows, self._verify_seconds)
            self._end_round()
        return outputs

    def _end_round(self) -> None:
        if self._round:
            self._round.release()
            self._round = None
