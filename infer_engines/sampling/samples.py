"""What the sampler knows of one answer."""

from dataclasses import dataclass, replace

from infer_engines.responses import FinishReason
from infer_engines.sampling.budget import Budget
from infer_engines.sampling.constraints.matcher import Matcher
from infer_engines.sampling.extras import Processor
from infer_engines.sampling.jobs import GenerateJob


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sample:
    """One of a job's `n` answers."""

    job: GenerateJob
    index: int
    token_ids: list[int]  # what the decoder has read: the prompt, or a start token, then the answer so far
    generated: int = 0
    extras: list[Processor] | None = None
    mask_ids: int = 0  # in all its sampling masks so far
    matcher: Matcher | None = None  # the sampler makes it, for a job with a constraint
    budget: Budget | None = None  # likewise, for one with `max_reasoning_tokens`

    @property
    def answered(self) -> int:
        """The length of the whole answer, over which a constraint, a budget and penalties hold."""
        return self.job.written + self.generated

    def copy(self) -> "Sample":
        """One that can go on by other tokens."""
        matcher, budget = self.matcher and self.matcher.copy(), self.budget and self.budget.copy()
        return replace(self, token_ids=[*self.token_ids], matcher=matcher, budget=budget)

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        self.generated += 1
        constraint = self.job.constraint
        if token_id in self.job.decoding.stop_token_ids or (constraint and token_id == constraint.end_id):
            return "stop"
        return "length" if self.generated >= self.job.max_tokens else None
