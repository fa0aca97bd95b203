"""The report's figures."""

from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from per_dqn.analysis.comparison import Comparison
from per_dqn.analysis.runs import SECONDS, STEP, VALUE, Arm
from per_dqn.analysis.statistics import estimate

STYLE: Any = {
    "text.parse_math": False,  # Labels are the user's text, dollar signs included.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "savefig.dpi": 110,
}
_DIAGNOSTICS = {
    "replay/effective_sample_size": "Effective sample size (share of batch)",
    "replay/sample_age": "Age of sampled items (steps)",
    "train/td_error": "Error of sampled items",
    "train/q_value": "Q-value of sampled items",
}
_POINTS = 60


def figures(comparison: Comparison) -> Iterator[tuple[str, str, Figure]]:
    """Each figure with its file's name and a caption."""
    figure, (by_step, by_time) = _figure(comparison, 2)
    for axes, column in (by_step, STEP), (by_time, SECONDS):
        _curves(axes, comparison.arms, "eval/return", column)
        axes.set_ylabel("Evaluation return")
        if comparison.threshold is not None:
            axes.axhline(comparison.threshold, color="grey", linestyle=":")
    yield "learning_curves", "Learning curves", figure

    figure, (area, final) = _figure(comparison, 2)
    for place, arm in enumerate(comparison.arms):
        _seeds(area, place, [run.area for run in arm.finished])
        _seeds(final, place, [run.summary["final_return"] for run in arm.finished])
    for axes, title in (area, "Area under curve (mean return)"), (final, "Final return"):
        axes.set(title=title, xticks=[], xlim=(-0.6, len(comparison.arms) - 0.4))
    yield "scores", "Every seed, with its arm's interquartile mean and interval", figure

    figure, panels = _figure(comparison, len(_DIAGNOSTICS))
    for axes, (tag, title) in zip(panels, _DIAGNOSTICS.items(), strict=True):
        _curves(axes, comparison.arms, tag, STEP)
        axes.set_title(title, fontsize="medium")
    yield "replay_diagnostics", "Replay diagnostics", figure


def _figure(comparison: Comparison, panels: int) -> tuple[Figure, Any]:
    arms = comparison.arms
    figure = Figure(figsize=(12, 3.8 + 0.25 * (len(arms) // 3)), layout="constrained")
    figure.suptitle(comparison.env)
    lines = [Line2D([], [], color=_colour(place)) for place in range(len(arms))]
    labels = [arm.label[:50] for arm in arms]
    figure.legend(lines, labels, loc="outside lower center", ncols=3, frameon=False)
    return figure, figure.subplots(1, panels)


def _curves(axes: Any, arms: list[Arm], tag: str, column: int) -> None:
    for place, arm in enumerate(arms):
        curves = [run.curves[tag] for run in arm.finished if tag in run.curves]
        if not curves:
            continue
        # A run that ended early holds its last value.
        start = max(curve[0, column] for curve in curves)
        end = max(curve[-1, column] for curve in curves)
        x = np.linspace(start, end, min(_POINTS, max(map(len, curves))))
        found = estimate([np.interp(x, curve[:, column], curve[:, VALUE]) for curve in curves])
        axes.plot(x, found.value, color=_colour(place), marker="o" if len(x) == 1 else None)
        axes.fill_between(x, found.low, found.high, color=_colour(place), alpha=0.2, linewidth=0)
    axes.set_xlabel("Steps" if column == STEP else "Seconds of training")
    if column == STEP:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _seeds(axes: Any, place: int, values: list[float]) -> None:
    if values:
        found, colour = estimate(values), _colour(place)
        axes.scatter(
            place + np.linspace(-0.3, 0, len(values)), values, color=colour, alpha=0.5, s=18
        )
        axes.vlines(place + 0.15, found.low, found.high, color=colour, linewidth=3)
        axes.scatter(place + 0.15, found.value, color=colour, marker="D")


def _colour(place: int) -> Any:
    return matplotlib.colormaps["tab10"](place % 10)
