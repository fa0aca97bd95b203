"""Runs as read from their folders, and the measures of one run."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from per_dqn.config import Settings
from per_dqn.errors import PerDqnError, RunError, SettingsError
from per_dqn.run.archive import DamagedError
from per_dqn.run.folder import RunFolder

_OURS = re.compile(rb"\A\W*\Z|^\W*format: \d", re.MULTILINE)  # Emptied, or with our format key.
STEP, SECONDS, VALUE = range(3)  # Columns of a curve.
# Keys that differ between runs of one arm.
_INCIDENTAL = "seed", "threads", "device", "checkpoint.every", "log.every", "env_workers", "tracker"


@dataclass(frozen=True)
class Run:
    path: Path
    settings: Settings
    summary: dict[str, Any]
    curves: dict[str, np.ndarray]
    failure: str | None = None

    @classmethod
    def read(cls, folder: RunFolder, settings: Settings) -> "Run":
        summary = folder.read_summary()
        try:
            if summary is None:
                raise RunError(_why_unfinished(folder))
            folder.read_settings()
            return cls(folder.path, settings, summary, _whole_curves(folder, summary))
        except PerDqnError as error:
            return cls(folder.path, settings, {}, {}, str(error))

    @property
    def evaluations(self) -> np.ndarray:
        return self.curves["eval/return"]

    @property
    def area(self) -> float:
        """The area under the evaluation curve, per step: the mean return over training."""
        spans = np.diff(self.evaluations[:, STEP], prepend=0)
        return float(np.average(self.evaluations[:, VALUE], weights=spans))

    def steps_to(self, threshold: float) -> int | None:
        solved = self.evaluations[self.evaluations[:, VALUE] >= threshold]
        return int(solved[0, STEP]) if len(solved) else None

    def stayed_solved(self, threshold: float) -> bool | None:
        """Whether every evaluation after the first solved one was solved too."""
        solved = self.evaluations[:, VALUE] >= threshold
        return bool(solved[solved.argmax() :].all()) if solved.any() else None


@dataclass(frozen=True)
class Arm:
    label: str
    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.failure is None]


def find_arms(roots: Sequence[Path]) -> tuple[list[Arm], dict[Path, str]]:
    """The runs in and below these folders, grouped by their settings, in the order given.

    A run whose settings can't be read belongs to no arm, and comes apart, with the cause.
    """
    groups: dict[str, dict[int, Run]] = {}
    unreadable = {}
    for root in roots:
        folders = _run_folders(root.expanduser())
        if not folders:
            raise SettingsError(f"{root} holds no run; name a run's folder, or one above it")
        for folder in folders:
            try:
                run = Run.read(folder, folder.read_settings())
            except PerDqnError as error:
                unreadable[folder.path] = str(error)
                continue
            by_seed = groups.setdefault(repr(sorted(_defining(run).items())), {})
            # The same seed twice is one piece of evidence, not two.
            if run.settings.seed not in by_seed or by_seed[run.settings.seed].failure:
                by_seed[run.settings.seed] = run
    arms = [list(by_seed.values()) for by_seed in groups.values()]
    return [Arm(_label(runs[0], [other[0] for other in arms]), runs) for runs in arms], unreadable


def _run_folders(root: Path) -> list[RunFolder]:
    """Other tools, such as Hydra and W&B, write files named config.yaml too."""
    configs = [path for path in root.rglob("config.yaml") if not path.parent.name.startswith(".")]
    found = {path.parent for path in configs if _OURS.search(path.read_bytes())}
    found |= {path.parent for path in root.rglob("events.*.per-dqn")}
    return [RunFolder(path) for path in sorted(found)]


def _why_unfinished(folder: RunFolder) -> str:
    if folder.failure_file.is_file():
        text = folder.failure_file.read_text(encoding="utf-8", errors="replace")
        return text.strip().rpartition("\n")[2] or "it failed, and its failure.txt is empty"
    if folder.summary_file.exists():
        return "its summary.json is damaged; resuming the run writes a new one"
    return "it has not finished"


def _whole_curves(folder: RunFolder, summary: dict[str, Any]) -> dict[str, np.ndarray]:
    try:
        curves = folder.read_curves(summary.get("metrics_crc"))
        whole = curves["eval/return"][-1][STEP] == summary["steps"]  # Format 1 has no checksum.
    except (OSError, ValueError, KeyError, csv.Error, DamagedError):
        whole = False
    if not whole:
        raise DamagedError("its metrics.csv is missing or damaged")
    if step := summary.get("limit_changed_at"):
        raise RunError(f"its scores from step {step:,} on are for another eval.max_steps")
    return {tag: np.array(points) for tag, points in curves.items()}


def _defining(run: Run) -> dict[str, Any]:
    values = run.settings.by_key() | {"actors": run.summary.get("actors", 0)}
    return {key: value for key, value in values.items() if key not in _INCIDENTAL}


def _label(run: Run, others: list[Run]) -> str:
    """The settings that tell this arm from the others on its environment."""
    own = _defining(run)
    rivals = [_defining(other) for other in others if other.settings.env == run.settings.env]
    rivals = [rival for rival in rivals if rival != own]
    keys = [key for key in ("agent.name", "replay.name") if any(r[key] != own[key] for r in rivals)]
    alike = [rival for rival in rivals if all(rival[key] == own[key] for key in keys)]
    keys += [key for key in own if any(rival.get(key) != own[key] for rival in alike)]
    return " ".join(f"{key.removesuffix('.name')}={own[key]}" for key in keys or ["replay.name"])
