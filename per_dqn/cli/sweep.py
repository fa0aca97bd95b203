"""`--multirun`: a grid of runs, or a search by one of Hydra's sweepers."""

import contextlib
import statistics
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from per_dqn.config.compose import Composer
from per_dqn.config.overrides import grid, split_hydra, split_paths, varying
from per_dqn.errors import RunError, SettingsError
from per_dqn.experiment import launch
from per_dqn.experiment.launch import Job
from per_dqn.experiment.request import fresh_or_resumed
from per_dqn.run.archive import DamagedError
from per_dqn.run.folder import RunFolder, safe_name, shell_word
from per_dqn.training.console import Console


def run(composer: Composer, arguments: Sequence[str]) -> None:
    overrides, paths = split_paths(arguments)
    if "resume" in paths:
        raise SettingsError("resume= takes one run; to go on with a sweep, repeat it with run_dir=")
    own, hydra_overrides = split_hydra(overrides)
    shared = [f"init_from={paths['init_from']}"] if "init_from" in paths else []
    hydra = composer.app.compose(hydra_overrides).hydra
    with composer.app.scope():
        given_root = paths.get("run_dir", None if hydra.sweep.dir == "." else hydra.sweep.dir)

    def claim_root() -> Path:
        return (
            RunFolder(given_root) if given_root else RunFolder.under(Path("runs"), "sweep")
        ).path

    if hydra.runtime.choices["hydra/sweeper"] != "basic":
        first = grid([line for line in own if "(" not in line])[0]
        plan, settings, _, _ = composer.compose([*first, *shared])
        picked = plan.overrides[len(first) :]
        root = claim_root()
        if any(root.glob("*/config.yaml")):
            raise SettingsError(f"{root} holds runs already, and a search needs a new folder")
        agent = [line for line in picked if line.startswith("agent=")]  # Its keys may be searched.
        trial = _Trial(composer, root.absolute(), shared)
        launch.multirun(composer.app, [*overrides, *agent], trial, root, [settings])
        with contextlib.suppress(FileNotFoundError):  # Not every sweeper writes this.
            print((root / "optimization_results.yaml").read_text(encoding="utf-8"), end="")
        print(f"View them: tensorboard --logdir {shell_word(root)}")
        return

    params = [f"{key}={value}" for key, value in (hydra.sweeper.params or {}).items()]
    combinations = grid([*params, *own])
    accepted = {}
    for number, differing in enumerate(varying(combinations)):
        try:
            job = composer.compose([*combinations[number], *shared, *hydra_overrides], number)
        except Exception as error:
            if len(combinations) == 1:
                raise
            _report(f"job {number}", error)
            continue
        name = job.subdir or numbered_name(number, differing)
        if name in accepted:
            raise SettingsError(f"hydra.sweep.subdir gives two jobs the folder {name}")
        accepted[name] = job
    if not accepted:
        sys.exit(2)
    root = claim_root()
    jobs = [Job(j.settings, root.absolute() / n, j.plan.overrides) for n, j in accepted.items()]
    run_jobs(
        composer, hydra_overrides, jobs, root, hydra.runtime.choices["hydra/launcher"] != "basic"
    )
    summaries = {name: RunFolder(root / name).read_summary() for name in accepted}
    for name, summary in summaries.items():
        print(
            f"{name}: " + (f"final return {summary['final_return']:.2f}" if summary else "failed")
        )
    print(f"View them: tensorboard --logdir {shell_word(root)}")
    if failed := len(combinations) - sum(map(bool, summaries.values())):
        raise RunError(f"{failed} of {len(combinations)} jobs did not finish")


def run_jobs(
    composer: Composer, hydra_overrides: Sequence[str], jobs: list[Job], root: Path, one_bar: bool
) -> None:
    damaged = {}
    for job in jobs:
        try:
            fresh_or_resumed(job.settings, job.path)  # Refuses a folder that holds some other run.
        except DamagedError as error:
            damaged[job.path] = str(error)
    for job in jobs:
        RunFolder(job.path).failure_file.unlink(missing_ok=True)
        if job.path in damaged:
            job.fail(damaged[job.path])
    jobs = [job for job in jobs if job.path not in damaged]
    with _progress(jobs) if one_bar and jobs else contextlib.nullcontext():
        launch.launch(composer.app, hydra_overrides, jobs, root, quiet=one_bar)


@contextlib.contextmanager
def _progress(jobs: list[Job]) -> Iterator[None]:
    """Watches the folders, which works wherever the launcher has put the jobs."""
    console, done = Console(), threading.Event()
    folders = [RunFolder(job.path) for job in jobs]

    def ended() -> int:
        return sum(f.summary_file.exists() or f.failure_file.exists() for f in folders)

    def watch() -> None:
        while not done.wait(0.5):
            console.progress(ended(), "")

    if already := ended():
        console.say(f"{already} of {len(jobs)} runs are finished already.")
    console.start(already, len(jobs), "run")
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        console.progress(ended(), "")
        console.stop()


@dataclass
class _Trial(launch.Task):
    """One point of a search. It scores the mean evaluation return, which rewards learning early."""

    composer: Composer
    root: Path
    shared: Sequence[str]

    def died(self, number: int, reason: str) -> None:
        print(f"error: trial {number}: {reason}", file=sys.stderr)

    def run(self, number: int) -> float:
        overrides = list(HydraConfig.get().overrides.task)
        try:
            settings = self.composer.compose([*overrides, *self.shared], number).settings
            job = Job(settings, self.root / f"{number:03d}")
        except Exception as error:
            _report(f"trial {number}", error)
            return float("-inf")
        job.run(launch.runs_in_parallel(), quiet=True)
        if not job.finished:
            return float("-inf")
        score = statistics.fmean(
            point[2] for point in RunFolder(job.path).read_curves()["eval/return"]
        )
        print(f"trial {number}: {score:.2f} with {' '.join(overrides)}", flush=True)
        return score


def _report(job: str, error: Exception) -> None:
    """An exception from the environment's own code keeps its traceback."""
    cause = error if isinstance(error, SettingsError) else traceback.format_exc()
    print(f"error: {job} is refused: {cause}", file=sys.stderr)


def numbered_name(number: int, overrides: Sequence[str]) -> str:
    return f"{number:03d}-{safe_name(','.join(overrides))}".rstrip("-")
