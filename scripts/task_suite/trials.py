"""Many short runs, side by side. Each leaves a few numbers in a folder, and is not run twice."""

import argparse
import functools
import hashlib
import json
import multiprocessing
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import per_dqn
from per_dqn.cli.common import count
from per_dqn.run.outputs import output_file
from per_dqn.training.variance import CEILING, GAIN
from task_suite import TASKS
from task_suite.scoring import score

FIRST_SEED = 500  # The defaults were tuned on seeds below 200.
_EVALUATIONS = 10


class Trial(NamedTuple):
    task: str  # Of the suite, or else a Gymnasium id.
    steps: int
    seed: int
    overrides: str = ""


class Outcome(NamedTuple):
    area: float  # Under the evaluation curve, per step.
    score: float  # Of the last policy: on the suite's scale, or else its return.
    gain: float
    ceiling: float
    algorithm: dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser, seeds: int) -> None:
    parser.add_argument("--seeds", type=count, default=seeds, help="how many")
    parser.add_argument("--processes", type=count, default=os.cpu_count())
    parser.add_argument(
        "--output", type=Path, default=Path("runs/trials"), help="empty it when the code changes"
    )


def short_steps(task: str) -> int:
    """Most of the learning falls within these."""
    return 10_000 if task in TASKS and TASKS[task].continuous else 20_000


def run_all(trials: Iterable[Trial], args: argparse.Namespace) -> dict[Trial, Outcome]:
    names = {trial: hashlib.sha256(repr(trial).encode()).hexdigest()[:16] for trial in trials}
    files = {trial: args.output / f"{name}.json" for trial, name in names.items()}
    missing = [trial for trial, file in files.items() if not file.exists()]
    list(_pool(args.processes).map(_run, missing, map(files.get, missing)))
    return {trial: Outcome(*json.loads(file.read_text())[1]) for trial, file in files.items()}


@functools.cache
def _pool(processes: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))


def _run(trial: Trial, file: Path) -> None:
    env = f"task_suite:{trial.task}-v0" if trial.task in TASKS else trial.task
    job = [f"env={env}", f"steps={trial.steps}", f"eval.every={trial.steps // _EVALUATIONS}"]
    job += ["eval.episodes=10", "checkpoint.every=0", "device=cpu", "threads=1"]
    with tempfile.TemporaryDirectory() as folder:
        run = per_dqn.train(
            [*job, *trial.overrides.split()], seed=trial.seed, run_dir=folder, quiet=True
        )
        outcome = outcome_of(trial.task, run)
    with output_file(file, file.parent) as path:
        path.write_text(json.dumps([trial, outcome]))


def outcome_of(task: str, run: Any) -> Outcome:
    curves = run.curves
    last = score(task, per_dqn.load_policy(run, "last").act) if task in TASKS else run.final_return
    gain, ceiling = curves.reindex(columns=[GAIN, CEILING]).median()
    return Outcome(curves["eval/return"].mean(), last, gain, ceiling, run.summary["algorithm"])
