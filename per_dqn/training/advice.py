"""What a run that has not learned is told at its end, from its own curves."""

from collections.abc import Mapping, Sequence

import numpy as np

from per_dqn.config import Settings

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
    longer, slower = f"steps={3 * settings.steps}", f"agent.lr={settings.agent.lr / 3:.1g}"
    enough = len(returns) >= 2 * _FEWEST_EPISODES

    if not returns.any() and not evaluations[-1]:
        return f"{_NOT_LEARNED}: it never saw a reward. Try {_more_exploring(settings)}."
    if enough and np.ptp(returns) == np.ptp(lengths) == 0 and evaluations[-1] <= returns[0]:
        same = f"every episode returned {returns[0]:g}, so it may never have reached a goal"
        return f"{_NOT_LEARNED}: {same}. Try {_more_exploring(settings)}."
    if abs(values[-1]) > 10 * _largest_value(settings, returns, lengths) > 0:
        diverged = f"its values diverged, to {values[-1]:.3g}"
        return f"{_NOT_LEARNED}: {diverged}. Try {slower}, or a lower agent.gamma."
    if not enough:
        return None

    early = returns[: max(np.count_nonzero(ends <= ends[-1] / 50), _FEWEST_EPISODES)]
    before, late = (_fifth(returns, ends, share * ends[-1]) for share in (0.8, 1.0))
    start, final, best = early.mean(), evaluations[-1], evaluations.max()
    luck = _CLEARLY * np.hypot(_error(early), late.std() / settings.eval.episodes**0.5)
    if best - final > max((best - start) / 2, 2 * luck):
        fell = f"This run has lost what it learned: its return fell from {best:.4g}"
        return f'{fell}. Try {slower}; load_policy(run, "best") has the earlier policy.'
    gain = late.mean() - start
    if _above(late, before) and (threshold is not None or late.mean() - before.mean() > gain / 5):
        return f"This run has not finished learning: it was still improving. Try {longer}."
    if not (_above(late, early) or final > start + luck or settings.init_from):
        return (
            f"{_NOT_LEARNED}: its returns are no better than at the start. Try {longer}, or "
            "preprocess.frame_stack=4 if one observation does not show the whole state."
        )
    if threshold is not None:
        return f"This run ended below {threshold:g}, where its task counts as solved. Try {longer}."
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


def _more_exploring(settings: Settings) -> str:
    agent, longer = settings.agent, f"steps={3 * settings.steps}"
    if agent.kind != "dqn":
        return f"{longer} train.learning_starts={settings.steps}, to act at random for longer"
    held = "" if agent.hold_zipf else " agent.hold_zipf=2"
    return f"{longer} agent.epsilon_start=1 agent.epsilon_fraction=0.8{held}, to explore for longer"
