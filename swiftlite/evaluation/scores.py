"""A mean over rows, with its 95% confidence interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000


@dataclass(frozen=True)
class Score:
    value: float
    low: float
    high: float


def mean_score(values: Sequence[float]) -> Score:
    """One value a row, since a row's samples are not independent of each other."""
    mean = fmean(values)
    return Score(mean, *(_wilson(mean, len(values)) if is_binary(values) else _bootstrap(values)))


def is_binary(values: Sequence[float]) -> bool:
    return all(value in (0, 1) for value in values)


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of these samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _wilson(share: float, rows: int) -> tuple[float, float]:
    pull = _Z**2 / rows
    centre = (share + pull / 2) / (1 + pull)
    reach = _Z * math.sqrt((share * (1 - share) + pull / 4) / rows) / (1 + pull)
    return 0.0 if share == 0 else centre - reach, 1.0 if share == 1 else centre + reach


def _bootstrap(values: Sequence[float]) -> tuple[float, float]:
    import numpy as np

    if len(values) == 1:
        return math.nan, math.nan
    rows, random = np.asarray(values), np.random.default_rng(0)
    low, high = np.quantile([random.choice(rows, len(rows)).mean() for _ in range(_RESAMPLES)], [0.025, 0.975])
    return float(low), float(high)
