"""Runs as read from their folders, and the measures of one run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from per_dqn.config import Settings
from per_dqn.errors import SettingsError
from per_dqn.run.folder import RunFolder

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
        summary, reason = folder.read_summary(), "it has not finished"
        if summary is not None:
            try:
                curves = {tag: np.array(points) for tag, points in folder.read_curves().items()}
            except (OSError, ValueError):
                curves = {}
            if "eval/return" in curves:
                return cls(folder.path, settings, summary, curves)
            reason = "its metrics.csv is missing or damaged"
        elif folder.failure_file.is_file():
            reason = folder.failure_file.read_text(encoding="utf-8").strip().rpartition("\n")[2]
        return cls(folder.path, settings, {}, {}, reason)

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


def find_arms(roots: Sequence[Path]) -> list[Arm]:
    """The runs in and below these folders, grouped by their settings, in the order given."""
    groups: dict[str, dict[int, Run]] = {}
    for root in roots:
        found = sorted(path.parent for path in root.expanduser().rglob("config.yaml"))
        folders = [RunFolder(path) for path in found if not path.name.startswith(".")]
        if not folders:
            raise SettingsError(f"{root} holds no run; name a run's folder, or one above it")
        for folder in folders:
            run = Run.read(folder, folder.read_settings())
            by_seed = groups.setdefault(repr(sorted(_defining(run).items())), {})
            # The same seed twice is one piece of evidence, not two.
            if run.settings.seed not in by_seed or by_seed[run.settings.seed].failure:
                by_seed[run.settings.seed] = run
    arms = [list(by_seed.values()) for by_seed in groups.values()]
    return [Arm(_label(runs[0], [other[0] for other in arms]), runs) for runs in arms]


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
