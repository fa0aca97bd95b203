"""Many runs, through any of Hydra's launchers."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from per_dqn.config import Settings
from per_dqn.config.application import Application
from per_dqn.config.overrides import literal, split_hydra
from per_dqn.errors import PerDqnError
from per_dqn.experiment.loading import load_job
from per_dqn.experiment.request import fresh_or_resumed
from per_dqn.run.folder import RunFolder
from per_dqn.training.console import Console


@dataclass(frozen=True)
class Job:
    settings: Settings
    path: Path
    overrides: Sequence[str] = ()  # What Hydra's launcher and callbacks see of it.

    @property
    def finished(self) -> bool:
        return RunFolder(self.path).read_summary() is not None

    def run(self, parallel: bool, quiet: bool) -> None:
        """Start the run or go on with it. A failure is noted in its folder, and not raised."""
        job = load_job()  # The launching process does without torch.

        settings = self.settings
        if parallel and settings.threads is None:
            settings = settings.model_copy(update={"threads": 1})
        try:
            # A requeued job may start before its predecessor has quite gone.
            job.run(fresh_or_resumed(settings, self.path, lock_wait=10), Console(quiet))
        except PerDqnError as error:
            self.fail(str(error))
        except Exception:
            self.fail(traceback.format_exc())

    def fail(self, reason: str) -> None:
        print(f"error: {self.path}: {reason}", file=sys.stderr)
        with contextlib.suppress(OSError, PerDqnError):  # The reason may be a full disk.
            folder = RunFolder(self.path)
            self.path.mkdir(parents=True, exist_ok=True)
            folder.failure_file.write_text(reason, encoding="utf-8")
            if not folder.holds_run():  # So that a later report on the folder finds this run.
                folder.write_settings(self.settings)


def launch(
    app: Application, hydra_overrides: Sequence[str], jobs: Sequence[Job], root: Path, quiet: bool
) -> None:
    """Run the jobs that are not finished. Their folders lie below `root`."""
    jobs = [job for job in jobs if not job.finished]
    if not jobs:
        return
    try:
        multirun(app, [*hydra_overrides, app.list_sweeper()], _Listed(jobs, root, quiet), root)
    except BrokenExecutor:
        # A worker died outright and took the pool along. Find out whose fault it was.
        if len(jobs) == 1:
            jobs[0].fail("its process died; it may have crashed or run out of memory")
            return
        for half in jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]:
            launch(app, hydra_overrides, half, root, quiet)


def multirun(
    app: Application, overrides: Sequence[str], task: Callable[[DictConfig], Any], root: Path
) -> None:
    app.main(task, ["--multirun", *overrides, f"hydra.sweep.dir={literal(os.path.abspath(root))}"])


def runs_in_parallel() -> bool:
    """Within a job: whether others may be running beside it."""
    return HydraConfig.get().runtime.choices["hydra/launcher"] != "basic"


@dataclass(frozen=True)
class _Listed:
    jobs: Sequence[Job]
    root: Path
    quiet: bool

    @property
    def job_overrides(self) -> list[list[str]]:
        return [
            [
                *split_hydra(job.overrides)[0],
                f"hydra.sweep.subdir={literal(os.path.relpath(job.path, self.root))}",
            ]
            for job in self.jobs
        ]

    def __call__(self, _config: DictConfig) -> None:
        parallel = runs_in_parallel()
        self.jobs[HydraConfig.get().job.num].run(parallel, self.quiet or parallel)
