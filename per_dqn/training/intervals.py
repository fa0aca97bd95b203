"""How far a mean over a few episodes may lie from the true one."""

import math
import statistics
from collections.abc import Sequence

import numpy as np


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval. One value gives none."""
    if len(values) < 2:
        return None
    mean, error = statistics.fmean(values), float(np.std(values, ddof=1)) / math.sqrt(len(values))
    reach = _t_quantile(len(values) - 1) * error
    return mean - reach, mean + reach


def _t_quantile(degrees: int) -> float:
    """With t = sqrt(degrees) tan(angle), the angle's density is cos(angle)^(degrees - 1)."""
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 4001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.cumsum([0, *(density[1:] + density[:-1])])
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, angles))
