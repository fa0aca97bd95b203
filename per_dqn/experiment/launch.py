"""Many runs, through any of Hydra's launchers."""

import contextlib
import json
import os
import shutil
import sys
import traceback
import uuid
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from per_dqn.config import Settings, validate
from per_dqn.config.application import Application
from per_dqn.config.overrides import literal, split_hydra
from per_dqn.errors import PerDqnError
from per_dqn.experiment import cluster
from per_dqn.experiment.loading import load_job
from per_dqn.experiment.pool import Pool
from per_dqn.experiment.request import fresh_or_resumed
from per_dqn.run.archive import writing
from per_dqn.run.folder import RunFolder
from per_dqn.training.console import Console

_INITIALIZER = "{_target_:per_dqn.experiment.pool.ignore_signals,_partial_:true}"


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
        except Exception as error:
            vars(error).pop("__notes__", None)  # A report quotes the last line.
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
    task, runs = _Listed.of(jobs, root, quiet), [job.settings for job in jobs]
    try:
        multirun(app, [*hydra_overrides, app.list_sweeper()], task, root, runs)
    except BrokenExecutor:
        # A worker died outright and took the pool along. Find out whose fault it was.
        if len(jobs) == 1:
            jobs[0].fail("its process died; it may have crashed or run out of memory")
        else:
            for half in jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]:
                launch(app, hydra_overrides, half, root, quiet)
    shutil.rmtree(task.folder, ignore_errors=True)  # An interrupted launcher's jobs may go on.


class Task:
    """What a launcher calls for each job."""

    pool: Pool | None = None

    def __call__(self, _config: DictConfig) -> float | None:
        with self.pool.working() if self.pool else contextlib.nullcontext():
            return self.run(HydraConfig.get().job.num)

    def run(self, number: int) -> float | None:
        raise NotImplementedError

    def died(self, number: int, reason: str) -> None:
        raise NotImplementedError


def multirun(
    app: Application, overrides: Sequence[str], task: Task, root: Path, runs: Sequence[Settings]
) -> None:
    """A scheduler is asked for what the largest of `runs` needs."""
    launcher = app.compose(split_hydra(overrides)[1]).hydra.launcher
    overrides = [*overrides, f"hydra.sweep.dir={literal(os.path.abspath(root))}"]
    with contextlib.ExitStack() as stack:
        if "submitit" in launcher._target_:
            overrides += cluster.fitted(launcher, runs)
            stack.enter_context(cluster.outliving_dead_jobs(task.died))
        elif "joblib" in launcher._target_ and _processes(launcher.n_jobs) > 1:
            task.pool = stack.enter_context(Pool.supervised())
            overrides.append(f"+hydra.launcher.initializer={_INITIALIZER}")
        app.main(task, ["--multirun", *overrides])


def _processes(n_jobs: int) -> int:
    """With one, joblib runs the jobs in this process."""
    import joblib

    return joblib.effective_n_jobs(n_jobs)


def runs_in_parallel() -> bool:
    """Within a job: whether others may be running beside it."""
    return HydraConfig.get().runtime.choices["hydra/launcher"] != "basic"


@dataclass
class _Listed(Task):
    """A launcher sends its task along with each job, so the jobs lie in `folder`, one to a file."""

    folder: Path
    count: int
    quiet: bool

    @classmethod
    def of(cls, jobs: Sequence[Job], root: Path, quiet: bool) -> "_Listed":
        task = cls(root.absolute() / f".jobs-{uuid.uuid4().hex[:8]}", len(jobs), quiet)
        with writing(root):
            task.folder.mkdir(parents=True)
            for number, job in enumerate(jobs):
                parts = job.settings.as_dict(), str(job.path), job.overrides
                (task.folder / f"{number}.json").write_text(json.dumps(parts))
        return task

    @property
    def job_overrides(self) -> list[list[str]]:
        return [
            [
                *split_hydra(job.overrides)[0],
                f"hydra.sweep.subdir={literal(os.path.relpath(job.path, self.folder.parent))}",
            ]
            for job in map(self._job, range(self.count))
        ]

    def run(self, number: int) -> None:
        parallel = runs_in_parallel()
        self._job(number).run(parallel, self.quiet or parallel)

    def died(self, number: int, reason: str) -> None:
        if not (job := self._job(number)).finished:
            job.fail(reason)

    def _job(self, number: int) -> Job:
        values, path, overrides = json.loads((self.folder / f"{number}.json").read_text())
        return Job(validate(values), Path(path), overrides)
