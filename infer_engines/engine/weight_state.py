"""Whether an engine's weights are fit to generate with."""

from collections.abc import Set
from dataclasses import dataclass

from infer_engines.backends.base import Job
from infer_engines.errors import EngineError, UnsupportedError, WeightSyncError

DISCARDED = "sleep(level=2) discarded the weights"
TORN = "the last weight update failed part-way"


@dataclass
class WeightState:
    """Changed only while the loop is paused."""

    version: int = 0
    asleep: bool = False
    lacking: frozenset[str] = frozenset()  # tensors that must be sent again
    why_lacking: str = ""

    def check_ready(self) -> None:
        if self.asleep:
            raise EngineError("the engine is asleep: call wake_up() first")
        if self.lacking:
            raise WeightSyncError(f"{self.why_lacking}: send a complete update before generating")

    def check(self, job: Job, folded: Set[str]) -> None:
        self.check_ready()
        if job.adapter is not None:
            check_no_adapter_folded(folded - job.adapter.weights.replaced.keys())


def check_no_adapter_folded(folded: Set[str]) -> None:
    if folded:
        raise UnsupportedError(
            f"the engine's weights have an adapter folded in (see {min(folded)}), and another would add to it: "
            'load the engine from the base model, or send that with update_weights(gather_weights(model, part="base"))'
        )
