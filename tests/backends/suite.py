import importlib
from dataclasses import dataclass, replace
from pathlib import Path

from tests.backends.environments import Environment

NATIVE = "infer_engines/backends/native/"
VLLM_BACKEND, LMDEPLOY_BACKEND, SGLANG_BACKEND, XLLM_BACKEND = (
    f"infer_engines/backends/{vendor}/" for vendor in ("vllm", "lmdeploy", "sglang", "xllm")
)
SWIFTLITE = "swiftlite/"
# The source that the engine never imports. All the rest is shared, and a change to it runs every suite.
UNSHARED = (
    NATIVE,
    VLLM_BACKEND,
    LMDEPLOY_BACKEND,
    SGLANG_BACKEND,
    XLLM_BACKEND,
    SWIFTLITE,
    "examples/",
    "benchmarks/",
)


@dataclass(frozen=True)
class Suite:
    """One run of pytest. Each package under tests/backends lists its own in `suites.SUITES`."""

    name: str
    environment: Environment | None  # None for the project's own
    arguments: list[str]
    # The starts of the paths that it tests without importing them, as through `load_engine` or a command.
    covers: tuple[str, ...] = UNSHARED
    module: str = ""  # the one that lists it, which `all_suites` fills in


def all_suites():
    modules = [
        f"tests.backends.{file.parent.name}.suites" for file in sorted(Path(__file__).parent.glob("*/suites.py"))
    ]
    return [replace(suite, module=module) for module in modules for suite in importlib.import_module(module).SUITES]
