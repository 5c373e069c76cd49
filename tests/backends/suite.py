from dataclasses import dataclass

from tests.backends.environments import Environment


@dataclass(frozen=True)
class Suite:
    """One run of pytest. Each package under tests/backends lists its own in `suites.SUITES`."""

    name: str
    environment: Environment | None  # None for the project's own
    arguments: list[str]
