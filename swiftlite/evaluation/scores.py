"""A mean over rows, with its 95% confidence interval."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Score:
    value: float
    low: float
    high: float
