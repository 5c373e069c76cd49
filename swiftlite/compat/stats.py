"""Token counts and rates, for `infer(..., metrics=[...])`."""

import time
from typing import Any, Protocol


class Metric(Protocol):
    def update(self, output: Any, /) -> object: ...


class InferStats:
    """The clock runs from when it is made or reset."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._started = time.perf_counter()
        self._usages: dict[str, Any] = {}  # by id, so that a response which comes twice counts once

    def update(self, output: Any) -> None:
        if output.usage is not None:
            self._usages[output.id] = output.usage

    def compute(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._started
        usages = list(self._usages.values())
        generated = sum(usage.completion_tokens for usage in usages)
        return {
            "num_prompt_tokens": sum(usage.prompt_tokens for usage in usages),
            "num_generated_tokens": generated,
            "num_samples": len(usages),
            "runtime": seconds,
            "samples/s": len(usages) / seconds,
            "tokens/s": generated / seconds,
        }
