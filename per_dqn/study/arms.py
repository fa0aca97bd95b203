"""From a comparison's overrides to its runs: arms, their candidates, and seeds."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from per_dqn.analysis.grouping import TUNING_RUNS, labels
from per_dqn.analysis.runs import Arm, StoredRun, planned_steps
from per_dqn.analysis.tuning import trial_scores
from per_dqn.config import Settings, targets
from per_dqn.config.application import Location
from per_dqn.config.overrides import check_job_count, grid, parse, public
from per_dqn.config.settings import Pluggable, flatten
from per_dqn.config.validation import GROUPS
from per_dqn.errors import RunError, SettingsError
from per_dqn.job import sources
from per_dqn.run.folder import RunFolder, safe_name
from per_dqn.secrets import hidden
from per_dqn.study.grid import Point, points
from per_dqn.study.launch import Job
from per_dqn.study.methods import Method, blaming, key_of

RunJobs = Callable[[list[Job], str], None]  # The text says which stage they are.

_FIRST_TUNING_SEED = 1_000_000
# These are uniform at alpha=0.
_POWERS_OF_ALPHA = "smoothed", "proportional", "rank", "lap", "relo", "recency"


@dataclass(frozen=True)
class Candidate:
    method: str
    tuned: dict[str, Any]  # Empty if nothing is tuned. An arm then has this one candidate.
    folder: Path  # Relative to that of all runs.
    job: Job


@dataclass(frozen=True)
class PlannedArm:
    label: str
    swept: dict[str, Any]
    method: dict[str, Any] | None  # Its method's own settings.
    candidates: list[Candidate]


class Plan:
    """An arm for each method at each point of the sweep. All is checked before any run starts."""

    def __init__(
        self,
        shared: Method,
        methods: Sequence[Method],
        seeds: int,
        tune_seeds: int,
        location: Location,
    ) -> None:
        self._location, self._names = location, [method.name for method in methods]
        methods = methods or [Method()]
        seed_lines = [line for line in shared.overrides if key_of(line) == "seed"]
        sweep = points([line for line in shared.overrides if line not in seed_lines])
        listed = grid(seed_lines)
        seeds = len(listed) if len(listed) > 1 else seeds
        grids = [method.on_top_of(shared).tune for method in methods]
        trials = tune_seeds * sum(len(grid(tune)) for tune in grids if tune)
        check_job_count(len(sweep) * (len(methods) * seeds + trials))

        def at(point: Point, seed: list[str]) -> Method:
            return dataclasses.replace(shared, overrides=[*point.overrides, *seed])

        swept = [_values(point.own, point.number) for point in sweep]
        self.arms = []
        for point, values, label in zip(sweep, swept, labels(swept), strict=True):
            for method in methods:
                with blaming(method.name):
                    candidates = self._candidates(method, at(point, listed[0]), point)
                self.arms.append(_planned_arm(method, label, values, candidates))
        self.jobs = [each.job for arm in self.arms for each in arm.candidates]
        self.envs = list(dict.fromkeys(job.settings.env for job in self.jobs))
        self._check_evaluations()

        others = (self._job(methods[0].on_top_of(at(sweep[0], seed))) for seed in listed[1:])
        first = [job.settings.seed for job in (self.jobs[0], *others)]
        self.seeds = list(dict.fromkeys(first) if first[1:] else range(first[0], first[0] + seeds))
        unused = (seed for seed in itertools.count(_FIRST_TUNING_SEED) if seed not in self.seeds)
        self.tuning_seeds = list(itertools.islice(unused, tune_seeds if trials else 0))
        self._placed: dict[tuple[str, str], Job] = {}

    @property
    def identity(self) -> object:
        """What stays the same when seeds, candidates or further arms are added."""
        return self.arms[0].label, list(self.arms[0].candidates[0].tuned)

    def content(self) -> object:
        """What must be the same for the runs of an earlier command to serve this one."""
        arms = [arm.candidates[0] for arm in self.arms]
        return self._names + [
            (
                {k: v for k, v in each.job.settings.by_key().items() if k not in each.tuned},
                sources.digests(each.job.settings),
            )
            for each in arms
        ]

    def run(self, output: Path, run_jobs: RunJobs) -> list[Arm]:
        tuned = [[each for each in arm.candidates if each.tuned] for arm in self.arms]
        trials: list[list[Arm]] = [[] for _ in self.arms]
        if candidates := list(itertools.chain(*tuned)):
            runs = iter(self._run(candidates, self.tuning_seeds, output / TUNING_RUNS, run_jobs))
            for own, choices in zip(trials, tuned, strict=True):
                values = [each.tuned for each in choices]
                own += map(Arm, labels(values), itertools.islice(runs, len(values)), values)
        winners = list(map(_winner, self.arms, trials))
        finals = self._run(winners, self.seeds, output / "runs", run_jobs)
        return [
            Arm(arm.label, runs, arm.swept, winner.tuned, own, arm.method)
            for arm, runs, winner, own in zip(self.arms, finals, winners, trials, strict=True)
        ]

    def _candidates(self, method: Method, shared: Method, point: Point) -> list[Candidate]:
        if twice := method.keys & set(map(key_of, point.own)):
            raise SettingsError(f"{min(twice)} is swept for all methods, so none can have its own")
        whole = method.on_top_of(shared)
        folder = Path(_folder_name([method.name] if method.name else []), point.name)
        return [
            Candidate(
                method.name, _values(lines), folder / _folder_name(lines), self._job(whole, *lines)
            )
            for lines in grid(whole.tune)
        ]

    def _job(self, method: Method, *tuned: str) -> Job:
        location = self._location._replace(name=method.config_name or self._location.name)
        job = Job.compose([*method.overrides, *tuned], method.keywords, location)
        _check_classes(job.settings)
        return dataclasses.replace(job, callbacks=method.callbacks)

    def _run(
        self,
        candidates: list[Candidate],
        seeds: list[int],
        root: Path,
        run_jobs: RunJobs,
    ) -> list[list[StoredRun]]:
        jobs = [[self._place(each, seed, root) for seed in seeds] for each in candidates]
        for own in jobs:
            _check_sources(own)
        # Seed by seed, so that a machine's changing load falls on every arm alike.
        in_turn = {job.path: job for row in zip(*jobs, strict=True) for job in row}
        stage = "Tuning" if seeds is self.tuning_seeds else "Comparison"
        run_jobs(list(in_turn.values()), f"{stage} runs: {len(in_turn)}")
        return [[StoredRun.read(RunFolder(job.path), job.settings) for job in own] for own in jobs]

    def _place(self, candidate: Candidate, seed: int, root: Path) -> Job:
        """Candidates that can't differ share their runs. Methods may differ in a Python object."""
        job = dataclasses.replace(
            candidate.job,
            settings=candidate.job.settings.model_copy(update={"seed": seed}),
            path=root.absolute() / candidate.folder / f"seed-{seed}",
            overrides=[*candidate.job.overrides, f"seed={seed}"],
        )
        key = candidate.method, json.dumps(_in_effect(job), sort_keys=True)
        return self._placed.setdefault(key, job)

    def _check_evaluations(self) -> None:
        if not all(job.settings.eval.episodes for job in self.jobs):
            raise SettingsError("a comparison goes by evaluations, and eval.episodes=0 makes none")
        for env in self.envs:
            arms = [job.settings for job in self.jobs if job.settings.env == env]
            if len({settings.eval.max_steps for settings in arms}) > 1:
                raise SettingsError("returns under two eval.max_steps can't be compared; give one")
            if not set.intersection(*(set(planned_steps(settings)) for settings in arms)):
                raise SettingsError(
                    "these arms would never be evaluated at the same step; give them one "
                    f"eval.every, of at most {min(settings.steps for settings in arms)}"
                )


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:6]


def _planned_arm(
    method: Method, label: str, swept: dict[str, Any], candidates: list[Candidate]
) -> PlannedArm:
    if not method.name:
        label = label or f"replay={candidates[0].job.settings.replay.name}"
        return PlannedArm(label, swept, None, candidates)
    own = {"config_name": method.config_name} if method.config_name else {}
    own |= _values(method.overrides) | flatten(hidden(method.keywords))
    own = {key: value for key, value in own.items() if value != {}}
    label = f"{method.name} {label}" if label else method.name
    return PlannedArm(label, {"method": method.name} | swept, own, candidates)


def _values(lines: Sequence[str], number: int = 0) -> dict[str, Any]:
    """As they were typed, so that a reference stays one. Each environment has a table anyway."""
    typed = {each.key_or_group: each.value() for each in map(parse, public(lines))}
    keys = [key for key in map(key_of, lines) if key != "env"]
    return {key: typed.get(key, f"<hidden {number + 1}>") for key in keys}


def _folder_name(lines: Sequence[str]) -> str:
    """It has no number, so that the runs are found again once methods or candidates are added."""
    return f"{safe_name(','.join(lines), 60)}-{digest(lines)}" if lines else ""


def _in_effect(job: Job) -> dict[str, Any]:
    """The settings, less those that are known to do nothing beside the others."""
    values = job.settings.as_dict(secrets=True)
    scheme = job.settings.replay
    is_flat = scheme.name in _POWERS_OF_ALPHA and job.settings.alpha == 0
    is_plain = scheme.target.startswith("per_dqn.") and not values["replay"].get("recent_mix")
    if is_plain and (is_flat or scheme.name == "uniform"):
        values |= dict.fromkeys(["alpha", "beta", "beta_end"])
    return values


def _check_classes(settings: Settings) -> None:
    """Otherwise a slip in the last arm's class would show only once the others have trained."""
    parts = {group: getattr(settings, group) for group in GROUPS}
    parts |= {f"{group}.{key}": value for group in GROUPS for key, value in parts[group]}
    for key, part in parts.items():
        if isinstance(part, Pluggable) and not part.target.startswith("per_dqn."):
            targets.constructor(key, part, object)


def _check_sources(jobs: list[Job]) -> None:
    """Finished runs count only for the code that they ran."""
    now = sources.digests(jobs[0].settings)
    for job in jobs:
        then = summary["sources"] if (summary := RunFolder(job.path).read_summary()) else {}
        if changed := [name for name in then if then[name] != now.get(name)]:
            raise SettingsError(
                f"{changed[0]} has changed since {job.path} was trained; name another --output"
            )


def _winner(arm: PlannedArm, trials: list[Arm]) -> Candidate:
    if not trials:
        return arm.candidates[0]
    scores = trial_scores(trials)
    if np.isnan(scores).all():
        run = next(run for trial in trials for run in trial.runs if run.failure)
        raise RunError(f"every candidate of {arm.label} failed, as {run.path} did: {run.failure}")
    return arm.candidates[np.nanargmax(scores)]
