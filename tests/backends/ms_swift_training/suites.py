from dataclasses import replace

from tests.backends.ms_swift.suites import MS_SWIFT
from tests.backends.suite import NATIVE, SWIFTLITE, Suite

OWN_PINS = replace(MS_SWIFT, name="ms-swift-training")

SUITES = [Suite("ms-swift-training", OWN_PINS, ["tests/backends/ms_swift_training"], (SWIFTLITE, NATIVE, "examples/"))]
