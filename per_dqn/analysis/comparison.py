"""From arms of runs to one table for each environment."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from per_dqn.analysis.runs import Arm
from per_dqn.analysis.statistics import (
    FEWEST_SEEDS,
    MOST_SEEDS,
    Estimate,
    Verdict,
    estimate,
    verdict,
)

HEADER = (
    "Arm",
    "Runs",
    "Area under curve",
    "Final return",
    "Solved",
    "Steps to solve",
    "Stayed solved",
    "Difference in area",
    "p",
    "Verdict",
)
_NONE = "-"


@dataclass(frozen=True)
class Comparison:
    env: str
    threshold: float | None
    arms: list[Arm]
    rows: list[tuple[str, ...]]  # One for each arm, under HEADER.
    notes: list[str]


def compare(arms: Sequence[Arm], threshold: float | None = None) -> list[Comparison]:
    """Returns on different environments are not comparable, so each has its own baseline."""
    by_env: dict[str, list[Arm]] = {}
    for arm in arms:
        by_env.setdefault(arm.runs[0].settings.env, []).append(arm)
    return [_compare(env, own_arms, threshold) for env, own_arms in by_env.items()]


def _compare(env: str, arms: list[Arm], threshold: float | None) -> Comparison:
    finished = [run for arm in arms for run in arm.finished]
    if threshold is None and finished:
        threshold = finished[0].summary["reward_threshold"]
    baseline, *others = arms
    rows = [(*_measures(baseline, threshold), _NONE, _NONE, "baseline")]
    notes = []
    for arm in others:
        found = verdict(_areas(baseline), _areas(arm), len(others))
        # The runs that survive are no fair sample of an arm.
        whole = all(len(each.finished) == len(each.runs) for each in (arm, baseline))
        word = found.word if whole else "inconclusive"
        difference = _NONE if np.isnan(found.difference.value) else _interval(found.difference, "+")
        rows.append((*_measures(arm, threshold), difference, f"{found.p_value:.3f}", word))
        if not whole:
            notes.append(f"{arm.label} gets no verdict while it or the baseline has failed runs.")
        elif word == "inconclusive" and not np.isnan(found.seeds_needed):
            notes.append(_what_it_would_take(arm, found))
        if whole and _areas(arm).keys() != _areas(baseline).keys():
            notes.append(f"{arm.label} has other seeds than the baseline, so they are not paired.")
    fewest = min(len(arm.runs) for arm in arms)
    if others and fewest < FEWEST_SEEDS:
        notes.append(
            f"With {fewest} seeds an arm, no difference can be told from chance; add seeds."
        )
    for arm in arms:
        notes += [f"Failed: {run.path}: {run.failure}" for run in arm.runs if run.failure]
    return Comparison(env, threshold, arms, rows, notes)


def _areas(arm: Arm) -> dict[int, float]:
    return {run.settings.seed: run.area for run in arm.finished}


def _what_it_would_take(arm: Arm, found: Verdict) -> str:
    many = found.seeds_needed > MOST_SEEDS
    seeds = f"over {MOST_SEEDS:,}" if many else f"about {found.seeds_needed}"
    return f"{arm.label}: if the difference is as measured, deciding it takes {seeds} seeds an arm."


def _measures(arm: Arm, threshold: float | None) -> tuple[str, ...]:
    runs = arm.finished
    count = str(len(runs)) if len(runs) == len(arm.runs) else f"{len(runs)} of {len(arm.runs)}"
    if not runs:
        return arm.label, count, *[_NONE] * 5
    area = _interval(estimate([run.area for run in runs]))
    final = _interval(estimate([run.summary["final_return"] for run in runs]))
    if threshold is None:
        return arm.label, count, area, final, *[_NONE] * 3
    steps = [step for run in runs if (step := run.steps_to(threshold)) is not None]
    stayed = sum(bool(run.stayed_solved(threshold)) for run in runs)
    return (
        *(arm.label, count, area, final, f"{len(steps)} of {len(runs)}"),
        _interval(estimate(steps)) if steps else _NONE,
        f"{stayed} of {len(steps)}" if steps else _NONE,
    )


def _interval(found: Estimate, sign: str = "") -> str:
    size = np.nanmax(np.abs(found)) if sign else abs(found.value)
    digits = 0 if size >= 1000 else 1 if size >= 10 else 3
    value, low, high = (f"{number:{sign},.{digits}f}" for number in found)
    return value if np.isnan(found.low) else f"{value} [{low}, {high}]"
