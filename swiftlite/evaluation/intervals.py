"""The 95% confidence interval of a mean over rows."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist, fmean

Interval = tuple[float, float]

_UNKNOWN = (math.nan, math.nan)
_Z = NormalDist().inv_cdf(0.975)


def interval_of(values: Sequence[float]) -> Interval:
    """One value a row, since a row's samples are not independent of each other."""
    if is_binary(values):
        return _wilson(fmean(values), len(values))
    # Agresti and Coull's extra rows.
    if _are_shares(values):
        return _within((0.0, 1.0), _padded(values, (0, 1), _Z**2 / 2))
    return _padded(values, (min(values), max(values)), _Z**2 / 2)


def interval_of_difference(pairs: Sequence[tuple[float, float]]) -> Interval:
    """Of each row's first score minus its second, with Bonett and Price's extra rows: a win and a loss."""
    differences = [new - old for new, old in pairs]
    if _are_shares([score for pair in pairs for score in pair]):
        return _within((-1.0, 1.0), _padded(differences, (-1, 1), 1))
    largest = max(map(abs, differences))
    return _padded(differences, (-largest, largest), 1)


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


def _are_shares(values: Sequence[float]) -> bool:
    return min(values) >= 0 and max(values) <= 1


def _within(scale: Interval, interval: Interval) -> Interval:
    return interval if math.isnan(interval[0]) else (max(interval[0], scale[0]), min(interval[1], scale[1]))


def _padded(values: Sequence[float], ends: Interval, extra_rows: float) -> Interval:
    """Student's interval, with extra rows at each end of the scale.

    They stand for the values that a few rows can miss. Without them, rows that mostly agree give almost no width.
    """
    rows = len(values)
    if rows == 1 or ends[0] == ends[1]:
        return _UNKNOWN
    padded, weights = [*values, *ends], [1.0] * rows + [extra_rows] * 2
    centre = fmean(padded, weights)
    reach = _student(rows - 1) * math.sqrt(fmean([(value - centre) ** 2 for value in padded], weights) / (rows - 1))
    return centre - reach, centre + reach


@cache
def _student(degrees: int) -> float:
    import numpy as np  # which can draw from the distribution, but has no quantile function for it

    return float(np.quantile(np.abs(np.random.default_rng(0).standard_t(degrees, 200_000)), 0.95))
