"""What the conformance suite holds the backend to: `pytest tests/conformance --target=plain_target`."""

from swiftlite import Capability
from tests.conformance.targets import CORE, Target

TARGETS = [Target("plain", CORE - {Capability.SCORE} | {Capability.LOGIT_BIAS, Capability.SAMPLING_MASK})]
