"""A program's way into a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Callback:
    """Override what you need. Returning `True` ends the run at this step, as a finished run."""

    def on_log(self, step: int, scalars: dict[str, float]) -> bool | None:
        """Every `log.every` steps, with the curves' values by tag."""

    def on_episode(self, step: int, score: float, length: int, info: dict[str, Any]) -> bool | None:
        """After each training episode, with the `info` of its last step."""

    def on_evaluation(self, step: int, score: float) -> bool | None:
        """After each evaluation, with its mean return."""

    def on_start(self, run_dir: Path, settings: Mapping[str, Any]) -> None:
        """Before the first step, and again on resuming. The settings come by dotted key."""

    def on_scalars(self, step: int, scalars: dict[str, float]) -> None:
        """With every point that goes to TensorBoard."""

    def on_end(self, summary: Mapping[str, Any] | None) -> None:
        """However the run ends. Only a finished run has a summary."""


class StopAt(Callback):
    def __init__(self, score: float) -> None:
        self._score = score

    def on_evaluation(self, step: int, score: float) -> bool:
        return score >= self._score
