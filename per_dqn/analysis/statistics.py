"""Estimates and verdicts from few seeds."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

LEVEL = 0.05
FEWEST_SEEDS = 4  # Fewer can all agree by chance too often, however small their spread.
MOST_SEEDS = 1000
_POWER = 0.8


class Estimate(NamedTuple):
    """An interquartile mean and its 95% interval: numbers, or arrays along a curve."""

    value: Any
    low: Any
    high: Any


class Verdict(NamedTuple):
    word: str  # better, worse or inconclusive
    p_value: float  # Adjusted for the number of arms, as the interval is.
    difference: Estimate  # The arm's mean less the baseline's.
    seeds_needed: float  # For each arm, were the difference as measured. It may be infinite.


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


def verdict(baseline: Mapping[int, float], arm: Mapping[int, float], arms: int = 1) -> Verdict:
    """From each seed's score, for one of `arms` that are all held against this baseline.

    Runs that share a seed share their luck, so the interval is Student's over the seeds'
    differences. Where the seeds differ it is Welch's. Either is widened by Bonferroni's rule, and
    the verdict is whether it leaves out 0.
    """
    seeds, level = min(len(arm), len(baseline)), LEVEL / arms
    if seeds < FEWEST_SEEDS:
        gap = np.mean([*arm.values()]) - np.mean([*baseline.values()]) if seeds else math.nan
        return Verdict("inconclusive", 1.0, Estimate(gap, math.nan, math.nan), math.nan)
    with warnings.catch_warnings(action="ignore"):  # SciPy warns when all seeds agree.
        if arm.keys() == baseline.keys():
            test = stats.ttest_rel([arm[seed] for seed in baseline], [*baseline.values()])
        else:
            test = stats.ttest_ind([*arm.values()], [*baseline.values()], equal_var=False)
        low, high = test.confidence_interval(1 - level)
    gap = float(np.mean([*arm.values()]) - np.mean([*baseline.values()]))
    p_value = 1.0 if np.isnan(test.pvalue) else min(1.0, arms * float(test.pvalue))
    if not np.isfinite(test.statistic):
        low = high = gap
    word = "inconclusive" if p_value > LEVEL else "better" if gap > 0 else "worse"
    size = abs(np.nan_to_num(test.statistic)) / math.sqrt(seeds)
    return Verdict(word, p_value, Estimate(gap, low, high), _seeds_needed(size, level))


def _seeds_needed(size: float, level: float) -> float:
    """To find a difference of `size` deviations four times in five."""
    seeds = np.arange(FEWEST_SEEDS, MOST_SEEDS + 1)
    bars = stats.t.isf(level / 2, seeds - 1) + stats.t.ppf(_POWER, seeds - 1)
    enough = seeds[np.sqrt(seeds) >= bars / size] if size else []
    return int(enough[0]) if len(enough) else math.inf
