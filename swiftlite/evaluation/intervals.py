"""The 95% confidence interval of a mean over rows."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

Interval = tuple[float, float]

_UNKNOWN = (math.nan, math.nan)
_Z = NormalDist().inv_cdf(0.975)


def interval_of(values: Sequence[float]) -> Interval:
    """One value a row, since a row's samples are not independent of each other."""
    return _wilson(fmean(values), len(values)) if is_binary(values) else _padded(values)


def interval_around(mean: float, standard_error: float | None, rows: int) -> Interval:
    """For rows that are not at hand. Only values of 0 and 1 give a share so large a standard error."""
    if standard_error is not None and rows > 1 and math.isclose(standard_error**2, mean * (1 - mean) / (rows - 1)):
        return _wilson(mean, rows)
    return (mean - _Z * standard_error, mean + _Z * standard_error) if standard_error else _UNKNOWN


def is_binary(values: Sequence[float]) -> bool:
    return all(value in (0, 1) for value in values)


def _wilson(share: float, rows: int) -> Interval:
    pull = _Z**2 / rows
    centre = (share + pull / 2) / (1 + pull)
    reach = _Z * math.sqrt((share * (1 - share) + pull / 4) / rows) / (1 + pull)
    return 0.0 if share == 0 else centre - reach, 1.0 if share == 1 else centre + reach


def _padded(values: Sequence[float]) -> Interval:
    """Student's interval, with Agresti and Coull's extra rows at each end of the scale.

    They stand for the values that a few rows can miss. Without them, rows that mostly agree give almost no width.
    """
    rows, ends = len(values), (min(values), max(values))
    if is_share := ends[0] >= 0 and ends[1] <= 1:
        ends = (0, 1)
    if rows == 1 or ends[0] == ends[1]:
        return _UNKNOWN
    padded, weights = [*values, *ends], [1.0] * rows + [_Z**2 / 2] * 2
    centre = fmean(padded, weights)
    reach = _student(rows - 1) * math.sqrt(fmean([(value - centre) ** 2 for value in padded], weights) / (rows - 1))
    low, high = centre - reach, centre + reach
    return (max(low, 0.0), min(high, 1.0)) if is_share else (low, high)


def _student(degrees: int) -> float:
    import numpy as np  # which can draw from the distribution, but has no quantile function for it

    return float(np.quantile(np.abs(np.random.default_rng(0).standard_t(degrees, 200_000)), 0.95))
