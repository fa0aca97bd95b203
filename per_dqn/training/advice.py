"""What a run is told at its end, from its own curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from per_dqn.config import Settings, validate
from per_dqn.errors import SettingsError

Curves = Mapping[str, Sequence[tuple[int, float, float]]]  # Points are (step, seconds, value).

_FEWEST_EPISODES = 5  # In each stretch of the run that is compared with another.
_CLEARLY = 3.0  # Standard errors.
_NOT_LEARNED = "This run has not learned"


def advice(settings: Settings, curves: Curves, threshold: float | None = None) -> str | None:
    """`threshold` is the return at which the environment counts as solved, if it names one."""
    _, evaluations = _curve(curves, "eval/return")
    ends, returns = _curve(curves, "train/episode_return")
    _, lengths = _curve(curves, "train/episode_length")
    _, values = _curve(curves, "train/q_value")
    solved = threshold is not None and evaluations[-1] >= threshold
    if solved or not len(values) or not len(returns):
        return None
    enough = len(returns) >= 2 * _FEWEST_EPISODES
    all_alike = np.ptp([*returns, *evaluations]) == 0
    # A return that never changes may also be the best one, which demonstrations teach at once.
    if all_alike and (not returns[0] or (enough and not np.ptp(lengths) and not settings.demos)):
        same = f"Every episode returned {returns[0]:g}"
        return f"{same}. If there is a reward that it has not found, {_exploring(settings)}."
    if abs(values[-1]) > 10 * _largest_value(settings, returns, lengths) > 0:
        return f"{_NOT_LEARNED}: its values diverged, to {values[-1]:.3g}. {_slower(settings)}."
    return _on_progress(settings, ends, returns, evaluations, threshold) if enough else None


def _on_progress(
    settings: Settings,
    ends: np.ndarray,
    returns: np.ndarray,
    evaluations: np.ndarray,
    threshold: float | None,
) -> str | None:
    early = returns[: max(np.count_nonzero(ends <= ends[-1] / 50), _FEWEST_EPISODES)]
    middle, before, late = (_fifth(returns, ends, share * ends[-1]) for share in (0.6, 0.8, 1.0))
    start, final, best = early.mean(), evaluations[-1], evaluations.max()
    luck = np.hypot(_error(early), late.std() / settings.eval.episodes**0.5)
    gain = late.mean() - start
    extend = f"resume it with steps={3 * settings.steps}"

    if best - final > max((best - start) / 2, 2 * _CLEARLY * luck):
        fell = f"its return fell from {best:.4g} to {final:.4g}"
        return f"This run has lost what it learned: {fell}. {_slower(settings)}."
    climbs = [(before, gain / 5), (middle, gain / 4)]
    if any(_above(late, past) and late.mean() - past.mean() > least for past, least in climbs):
        return f"This run was still improving at its end; {extend}."
    improved = _above(late, early) or final > start + _CLEARLY * luck
    if not (improved or settings.init_from or settings.demos):
        change = f"from {start:.4g} at the start to {late.mean():.4g} in training"
        change += f", and {final:.4g} in the last evaluation"
        verdict = f"This run's returns went {change}, which luck could explain"
        if max(gain, final - start) <= 0:
            verdict = f"{_NOT_LEARNED}: its returns went {change}"
        return f"{verdict}. To give it longer, {extend}.{_remembering(settings)}"
    if threshold is not None:
        below = f"This run ended at {final:.4g}, below the {threshold:g} that solves its task"
        return f"{below}, and had stopped improving clearly; {extend}.{_remembering(settings)}"
    if improved and not _above(late, middle) and _CLEARLY * _error(late) < gain / 4:
        return (
            "This run's training returns have reached a plateau. To see whether it is a good one, "
            "compare the policy with your own rule: scripts/evaluate.py has --rule and --baselines."
        )
    return None


def _curve(curves: Curves, tag: str) -> tuple[np.ndarray, np.ndarray]:
    steps, _, values = np.reshape(curves.get(tag, ()), (-1, 3)).T
    return steps, values


def _fifth(returns: np.ndarray, ends: np.ndarray, until: float) -> np.ndarray:
    """The returns of the fifth of the run that ends at `until`, or of a few more episodes."""
    first, last = np.searchsorted(ends, [until - ends[-1] / 5, until], side="right")
    last = max(last, _FEWEST_EPISODES)
    return returns[min(first, last - _FEWEST_EPISODES) : last]


def _error(returns: np.ndarray) -> float:
    return returns.std(ddof=1) / len(returns) ** 0.5


def _above(later: np.ndarray, earlier: np.ndarray) -> bool:
    return later.mean() - earlier.mean() > _CLEARLY * np.hypot(_error(later), _error(earlier))


def _largest_value(settings: Settings, returns: np.ndarray, lengths: np.ndarray) -> float:
    """Roughly the most that the rewards seen could add up to, were episodes never cut."""
    horizon = 1 / max(1 - settings.agent.gamma, 1e-4)
    return np.abs(returns * np.maximum(horizon / lengths, 1)).max()


def _slower(settings: Settings) -> str:
    return f"Train a new one with agent.lr={settings.agent.lr / 3:.1g}"


def _exploring(settings: Settings) -> str:
    longer = f"steps={3 * settings.steps}"
    if _can_change(settings, "explore", "deep"):
        return "train a new run with explore=deep"
    if settings.agent.actions != "discrete":
        return f"train a new run with {longer} train.learning_starts={settings.steps}"
    return f"train a new run with {longer}, or show it the way with demos"


def _remembering(settings: Settings) -> str:
    if _can_change(settings, "memory", True):
        change = "memory=true"
    elif settings.preprocess.frame_stack > 1 or settings.memory or settings.hindsight:
        return ""
    else:
        change = "preprocess.frame_stack=4"
    # Weights that are taken over fix what the network reads.
    new_run = "a new run, without init_from," if settings.init_from else "a new run"
    return f" If one observation does not show the whole state, train {new_run} with {change}."


def _can_change(settings: Settings, key: str, value: Any) -> bool:
    try:
        validate(settings.as_dict() | {key: value})
    except SettingsError:
        return False
    return getattr(settings, key) != value
