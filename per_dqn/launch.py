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

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from per_dqn.compose import Composer
from per_dqn.config import Settings
from per_dqn.errors import PerDqnError
from per_dqn.overrides import explained_hydra_errors, parse, quoted
from per_dqn.request import fresh_or_resumed
from per_dqn.run.folder import RunFolder
from per_dqn.training.console import Console


@dataclass(frozen=True)
class Job:
    settings: Settings
    path: Path

    @property
    def finished(self) -> bool:
        return RunFolder(self.path).read_summary() is not None

    def run(self, parallel: bool, quiet: bool) -> None:
        """Start the run or go on with it. A failure is noted in its folder, and not raised."""
        from per_dqn import job  # The launching process does without torch.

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


def split_hydra(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """The overrides of the runs, and those of Hydra itself."""
    own = [line for line in overrides if line.lstrip("+~").startswith(("hydra.", "hydra/"))]
    return [line for line in overrides if line not in own], own


def grid(overrides: Sequence[str]) -> list[list[str]]:
    """Every combination of the swept values. The last override varies fastest."""
    with explained_hydra_errors():
        return BasicSweeper.split_arguments(parse(overrides), max_batch_size=None)[0]


def varying(combination: Sequence[str], combinations: Sequence[Sequence[str]]) -> list[str]:
    return [line for line in combination if not all(line in other for other in combinations)]


def launch(
    composer: Composer, hydra_overrides: Sequence[str], jobs: Sequence[Job], root: Path, quiet: bool
) -> None:
    """Run the jobs that are not finished."""
    jobs = [job for job in jobs if not job.finished]
    if not jobs:
        return
    # The jobs are composed already, so all that Hydra sweeps over is their number.
    overrides = [*hydra_overrides, "++hydra.sweeper.params=null", f"+job=range({len(jobs)})"]
    try:
        multirun(composer, overrides, _Numbered(jobs, quiet), root)
    except BrokenExecutor:
        # A worker died outright and took the pool along. Find out whose fault it was.
        if len(jobs) == 1:
            jobs[0].fail("its process died; it may have crashed or run out of memory")
            return
        for half in jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]:
            launch(composer, hydra_overrides, half, root, quiet)


def multirun(
    composer: Composer, overrides: Sequence[str], task: Callable[[DictConfig], Any], root: Path
) -> None:
    GlobalHydra.instance().clear()
    hydra = Hydra.create_main_hydra2("per-dqn", composer.search_path())
    sweep_dir = quoted(os.path.abspath(root).replace("${", "\\${"))
    try:
        with explained_hydra_errors():
            overrides = [*overrides, f"hydra.sweep.dir={sweep_dir}"]
            hydra.multirun(composer.config_name, task, overrides, with_log_configuration=False)
    finally:
        GlobalHydra.instance().clear()


def runs_in_parallel() -> bool:
    """Within a job: whether others may be running beside it."""
    return HydraConfig.get().runtime.choices["hydra/launcher"] != "basic"


@dataclass(frozen=True)
class _Numbered:
    jobs: Sequence[Job]
    quiet: bool

    def __call__(self, config: DictConfig) -> None:
        parallel = runs_in_parallel()
        self.jobs[config.job].run(parallel, self.quiet or parallel)
