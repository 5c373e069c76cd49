"""Replicas of the native backend on a local Ray cluster."""

from swiftlite import Capability
from tests.conformance.targets import CONSTRAINTS, CORE, TRAINER_OPTIONS, Target


class OnRay(Target):
    def open(self, model, **options):
        """The engine that most tests share has two. One that a test starts beside it has one, as a start is slow."""
        import ray

        return super().open(model, replicas=1 if ray.is_initialized() else 2, ray_options={"num_cpus": 0.1}, **options)


REQUIRED = (
    CORE
    | TRAINER_OPTIONS
    | CONSTRAINTS
    | {Capability.REASONING_BUDGET}
    | {Capability.BEAM_SEARCH, Capability.ADAPTERS, Capability.WEIGHT_READ_BACK, Capability.SLEEP}
)
TARGETS = [OnRay("native", REQUIRED, vision_kinds=("qwen2_vl",))]
