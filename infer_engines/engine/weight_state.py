"""Which weights an engine holds, and whether they are fit to generate with."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from infer_engines.backends.base import Job
from infer_engines.errors import EngineError, UnsupportedError, WeightSyncError


@dataclass
class WeightState:
    """Changed only while the loop is paused."""

    version: int = 0
    asleep: bool = False
    merged: set[str] = field(default_factory=set)  # tensors that are not the base's, since an adapter is merged in
    lacking: frozenset[str] = frozenset()  # tensors that must be sent again
    why_lacking: str = ""

    def check_ready(self) -> None:
        if self.asleep:
            raise EngineError("the engine is asleep: call wake_up() first")
        if self.lacking:
            raise WeightSyncError(f"{self.why_lacking}: send a complete update before generating")

    def check(self, job: Job) -> None:
        self.check_ready()
        if job.adapter is not None:
            self.check_is_base(replaced=job.adapter.weights.replaced)

    def check_is_base(self, replaced: Iterable[str]) -> None:
        """For an adapter that brings its own values for the tensors in `replaced`."""
        if merged := self.merged.difference(replaced):
            raise UnsupportedError(
                f"the engine's weights have an adapter merged in (see {min(merged)}), and another would add to it: "
                "load the engine from the base model, or send that with "
                'update_weights(gather_weights(model, part="base"))'
            )
