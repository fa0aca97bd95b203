"""Estimates and verdicts from few seeds."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

LEVEL = 0.05


class Estimate(NamedTuple):
    """An interquartile mean and its 95% interval: numbers, or arrays along a curve."""

    value: Any
    low: Any
    high: Any


class Verdict(NamedTuple):
    word: str  # better, worse or inconclusive
    p_value: float  # Adjusted for the number of arms.


def iqm(samples: np.ndarray, axis: int = 0) -> Any:
    return stats.trim_mean(samples, 0.25, axis=axis)


def estimate(samples: ArrayLike) -> Estimate:
    """Over the first axis, which is the seeds. One seed gives no interval."""
    values = np.asarray(samples, float)
    centre = iqm(values)
    if len(values) < 2:
        return Estimate(centre, centre * math.nan, centre * math.nan)
    with warnings.catch_warnings(action="ignore"):  # SciPy warns when all seeds agree.
        result = stats.bootstrap((values,), iqm, n_resamples=2000, method="percentile", rng=0)
    return Estimate(centre, *result.confidence_interval)


def verdicts(baseline: ArrayLike, arms: Sequence[ArrayLike]) -> list[Verdict]:
    """A permutation test on the difference of interquartile means, with Holm's correction.

    Bootstrap intervals are too narrow with few seeds to decide by. This test holds its level with
    any number: if no arm differs, the chance that any is called better or worse is at most 5%.
    """
    tests = [_test(np.asarray(arm, float), np.asarray(baseline, float)) for arm in arms]
    found: dict[int, Verdict] = {}
    adjusted = 0.0
    for place, index in enumerate(sorted(range(len(tests)), key=lambda i: tests[i][1])):
        difference, p_value = tests[index]
        adjusted = min(1.0, max(adjusted, (len(tests) - place) * p_value))
        direction = "better" if difference > 0 else "worse"
        decided = adjusted <= LEVEL and difference != 0
        found[index] = Verdict(direction if decided else "inconclusive", adjusted)
    return [found[index] for index in range(len(tests))]


def can_decide(seeds: int, arms: int) -> bool:
    """Whether even arms that lie wholly apart from the baseline would get a verdict."""
    apart = np.arange(seeds, dtype=float)
    return verdicts(apart, [apart + 2 * seeds] * arms)[0].word == "better"


def _test(arm: np.ndarray, baseline: np.ndarray) -> tuple[float, float]:
    if min(len(arm), len(baseline)) < 2:
        return 0.0, 1.0

    def difference(first: np.ndarray, second: np.ndarray, axis: int) -> Any:
        return iqm(first, axis) - iqm(second, axis)

    result = stats.permutation_test((arm, baseline), difference, n_resamples=4999, rng=0)
    return float(result.statistic), float(result.pvalue)
