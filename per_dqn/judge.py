"""What episodes show of a policy's mean return, and of its lead over another.

A few episodes can miss a rare loss, and then look certain. So beside Student's interval we take
Gaffke's (2005), which adds one imagined episode at the worst, or the best, that the run has seen.
The wider bound counts. docs/runs.md has the method's results on known truths.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

EXACT, ONE_SAMPLE = "exact", "one sample"
_DRAWS, _GROUPS = 2000, 100  # Of random weights; of the values that they are put on.
_TELLING_LENGTH = 10  # Steps. Episodes this long are not the same by coincidence.
_CLEARLY = 3.0  # Standard errors.


class Seen(NamedTuple):
    """The range of all of a run's returns, exploring ones included."""

    low: float = 0.0
    high: float = 0.0
    episodes: int = 0
    deterministic: bool = False  # Whether its extremes came again from the same actions.

    def including(self, returns: Iterable[float]) -> "Seen":
        new = list(returns)
        known = [*new, *self[:2] * bool(self.episodes)] or [0.0]
        return self._replace(low=min(known), high=max(known), episodes=self.episodes + len(new))


class Episode(NamedTuple):
    score: float
    length: int = 1
    info: Mapping[str, Any] = {}  # That of its last step.
    cut: str | None = None  # Why evaluation broke it off, so that `score` is a part of its return.
    trace: int | None = None  # Equal where the observations and rewards were; None: not known.


class Finding(NamedTuple):
    """A mean, and how far it can be trusted."""

    mean: float
    interval: tuple[float, float] | None
    basis: str | None = None  # EXACT or ONE_SAMPLE, where all episodes were the same.
    allows_for: float | None = None  # A return that only the run has met, if that sets the width.
    needed: int | None = None  # Episodes that would settle a lead, or a mean to within a tenth.

    @property
    def sign(self) -> int:
        """1 or -1, if it is settled that the mean lies above or below 0."""
        low, high = (self.mean,) * 2 if self.basis == EXACT else self.interval or (0, 0)
        return int(low > 0) - int(high < 0)

    def __str__(self) -> str:
        return f"{self.number(self.mean)} {self.spread}"

    @property
    def spread(self) -> str:
        if self.interval:
            return "(95% interval {} to {})".format(*map(self.number, self.interval))
        return f"({self.basis}: every episode was the same)" if self.basis else "(no interval)"

    @property
    def caveat(self) -> str:
        if self.allows_for is None:
            return ""
        return (
            f"The interval allows for a return of {number(self.allows_for)}, which the run has met"
        )

    def number(self, value: float) -> str:
        return number(value, self.interval[1] - self.interval[0] if self.interval else 0)


def number(value: float, width: float = 0) -> str:
    """Two decimals, or as many as show two digits of the value, and of an interval's width."""
    scale = min((abs(each) for each in (value, width) if 0 < abs(each) < 1), default=1)
    decimals = max(2, 1 - math.floor(math.log10(scale)))
    return f"{value:.{decimals}f}" if decimals <= 8 else f"{value:.6g}"


def judge(
    played: Sequence[Episode],
    against: Sequence[Episode] | None = None,
    seen: Seen = Seen(),  # noqa: B008 (It can't change.)
    own: bool = True,
    level: float = 0.95,
) -> Finding:
    """The mean return, or with `against`, the lead over those episodes of the same seeds.

    Unless they are from the run's `own` environment, episodes that are the same count once.
    """
    sides = [played] if against is None else [played, against]
    returns = np.array([[episode.score for episode in side] for side in sides], float)
    values = returns[0] - returns[1:].sum(0)
    mean = math.fsum(values) / len(values)
    count = len(values) if own else min(map(_distinct, sides))
    if len(values) > 1 and all(map(all_the_same, sides)) and (seen.deterministic or not own):
        return Finding(mean, None, EXACT if own else ONE_SAMPLE)
    if count < 2:
        return Finding(mean, None, ONE_SAMPLE if len(values) > 1 else None)

    # How far one more episode could fall below the mean, or rise above it, and by which return.
    falls: list[tuple[float, float | None]] = [(mean - values.min(), None)]
    rises: list[tuple[float, float | None]] = [(values.max() - mean, None)]
    # Ordinary noise reaches this far in as many episodes, and Student's interval covers that.
    usual = (1 + math.sqrt(2 * math.log(seen.episodes or 1))) * returns.std(1, ddof=1).max()
    for index, side in enumerate(returns if seen.episodes else ()):
        below, above = (rises, falls) if index else (falls, rises)
        below.append((side.mean() - seen.low - usual, seen.low))
        above.append((seen.high - side.mean() - usual, seen.high))
    fall, rise = (max(each, key=lambda pair: pair[0]) for each in (falls, rises))
    deviation = float(values.std() * math.sqrt(count / (count - 1)))
    student = _t_quantile(count - 1, level) * deviation / math.sqrt(count)
    low, high = _gaffke(values - mean, count, -fall[0], rise[0], level)
    interval = mean + min(low, -student), mean + max(high, student)
    if not (np.ptp(returns, 1).any() or max(fall[0], rise[0]) > 1e-9 * abs(mean)):
        return Finding(mean, None)  # Nothing has varied yet, which shows nothing.

    reach, extreme = max(fall, rise, key=lambda pair: pair[0])
    if against is not None:  # Only the side toward 0 stands in a verdict's way.
        reach, extreme = fall if mean > 0 else rise
    wanted, unseen = abs(mean) / (10 if against is None else 1), -math.log((1 - level) / 2) * reach
    # The n at which unseen / n + 2 deviation / sqrt(n) comes down to what is wanted.
    root = wanted and (deviation + math.sqrt(deviation**2 + wanted * unseen)) / wanted
    needed = math.ceil(max(root**2, 2 * len(values))) if 0 < root < 1e5 else None
    return Finding(mean, interval, None, extreme if unseen / count > 2 * student else None, needed)


def all_the_same(played: Sequence[Episode]) -> bool:
    return played[0].trace is not None and len({episode.trace for episode in played}) == 1


def clearly_above(later: np.ndarray, earlier: np.ndarray) -> bool:
    """For returns that are not paired. It goes by ranks (Mann-Whitney), which no outlier sways."""
    _, places, ties = np.unique([*later, *earlier], return_inverse=True, return_counts=True)
    ranks = (np.cumsum(ties) - ties / 2)[places]
    gap = ranks[: len(later)].mean() - ranks[len(later) :].mean()
    error = ranks.std(ddof=1) * math.sqrt(1 / len(later) + 1 / len(earlier))
    return bool(gap > _CLEARLY * error and later.mean() > earlier.mean())


def _distinct(played: Sequence[Episode]) -> int:
    traces = Counter(each.trace for each in played if each.length >= _TELLING_LENGTH)
    return len(played) - sum(count - 1 for trace, count in traces.items() if trace is not None)


def _gaffke(values: np.ndarray, count: int, lowest: float, highest: float, level: float) -> Any:
    """Quantiles of the mean under random weights, with one more value at the end in question."""
    ordered, ends = np.sort(values), _GROUPS // 4
    groups = (
        list(ordered[:, None])
        if len(ordered) <= _GROUPS
        else [
            *ordered[:ends, None],
            *np.array_split(ordered[ends:-ends], 2 * ends),
            *ordered[-ends:, None],
        ]
    )
    shares = [len(group) * count / len(values) for group in groups]
    weights = np.random.default_rng(0).gamma([*shares, 1], size=(_DRAWS, len(groups) + 1))
    weights /= weights.sum(1, keepdims=True)
    means, last = weights[:, :-1] @ [group.mean() for group in groups], weights[:, -1]
    low = np.quantile(means + last * lowest, (1 - level) / 2)
    return float(low), float(np.quantile(means + last * highest, (1 + level) / 2))


def _t_quantile(degrees: int, level: float) -> float:
    """With t = sqrt(degrees) tan(angle), the angle's density is cos(angle)^(degrees - 1)."""
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 4001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(degrees) * math.tan(np.interp(level * mass[-1], mass, angles))
