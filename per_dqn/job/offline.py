"""`data`: a run that learns from a log alone, or that starts with one in its buffer."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from per_dqn.adapt.decisions import Decision
from per_dqn.config import Settings
from per_dqn.config.streams import Stream
from per_dqn.envs.task import Task
from per_dqn.errors import SettingsError
from per_dqn.fused import NotFusable, fuse
from per_dqn.jit import shared_compilation
from per_dqn.job import footprint, parts
from per_dqn.job.build import Built, build
from per_dqn.job.leakage import check_unseen
from per_dqn.job.survey import Description, Environments
from per_dqn.logs.estimate import estimate
from per_dqn.logs.fitted_q import FittedQ
from per_dqn.logs.log import Log, Spans
from per_dqn.logs.opening import open_log
from per_dqn.logs.plan import Plan
from per_dqn.logs.source import LogSource, fill
from per_dqn.process_state import generators
from per_dqn.process_state.modes import own_torch
from per_dqn.training.console import Console
from per_dqn.training.loop import Trainer

# The only values that these keys can have, with any log and with a log alone.
_WITH_A_LOG = {
    "memory": False,
    "explore": "epsilon",
    "hindsight": 0,
    "demos": None,
    "replay.stages": [],
    "preprocess.frame_stack": 1,
}
_WITH_A_LOG_ALONE = _WITH_A_LOG | {
    "eval.episodes": 0,
    "eval.env": None,
    "wrappers": [],
    "num_envs": 1,
    "action_mask": False,
    "agent.n_step": 1,
    "agent.remove_luck": False,
}


@contextlib.contextmanager
def build_on_log(
    settings: Settings, stored_task: Description, is_new: bool, plan: Plan | None, console: Console
) -> Iterator[Built]:
    """In place of the survey and the build. `plan` is that which the settings were composed for."""
    settings = settings.model_copy(update={"action_mask": settings.action_mask is True})
    assert settings.data
    _check(settings, _WITH_A_LOG_ALONE, "a run on a log alone")
    plan = plan or Plan(open_log(settings.data, settings.columns))
    log, kind = plan.log, settings.agent.actions
    task = Task.rebuild(stored_task) if stored_task else log.task(kind)
    if task.masked or task.actions.form == "branched":
        raise SettingsError(f"{log.title}: a log alone can't train with masks or with branches")
    footprint.check(settings, task)
    if is_new and settings.init_from and plan.held_out.size:
        check_unseen(plan, task, settings.init_from)
    envs = Environments(settings, task, None, [], is_new)
    with (
        shared_compilation(console.say),
        footprint.explained(),
        build(envs, console, lambda *_: LogSource(log)) as built,
    ):
        trainer, given = built.trainer, settings.by_key()
        for _ in log.in_pieces(plan.held_out, task):  # It refuses now what would fail at the end.
            pass
        if is_new:
            _fill(trainer, log, plan.learned)
            own = [each for each in plan.rulings(kind) if given[each.key] == each.value]
            trainer.adapter.decisions.made += [Decision(0, *each) for each in own]
        notes = [*plan.notes(), _actions_in_words(task)]
        yield dataclasses.replace(built, notes=notes, estimate=lambda: _estimate(trainer, plan))


def start_with_log(trainer: Trainer, console: Console) -> None:
    """The log's steps are stored as the run's own would be, and give way to those in time."""
    settings = trainer.settings
    assert settings.data
    _check(settings, _WITH_A_LOG, "a run that starts with a log")
    log = open_log(settings.data, settings.columns)
    _fill(trainer, log, log.episodes)
    console.say("\n".join(log.notes))


def _check(settings: Settings, needed: dict[str, Any], run: str) -> None:
    given = settings.by_key()
    for key, value in needed.items():
        if given.get(key, value) != value:
            raise SettingsError(f"{key}={given[key]} can't apply to {run} (data={settings.data})")


def _fill(trainer: Trainer, log: Log, spans: Spans) -> None:
    settings, task = trainer.settings, trainer.learner.task
    if spans.steps > trainer.replay.capacity:
        raise SettingsError(
            f"{log.title} has {spans.steps:,} steps to learn from; make room for them with "
            f"replay.capacity={spans.steps + trainer.replay.capacity}"
        )
    fields, gamma = parts.build_fields(settings, task), settings.agent.first_gamma
    clips = settings.preprocess.clip_rewards
    trainer.collector.lengths.update(fill(trainer.replay, log, spans, task, fields, gamma, clips))


def _actions_in_words(task: Task) -> str:
    actions: Any = task.actions
    if actions.kind == "discrete":
        return f"Actions: one of {[actions.decode(n).tolist() for n in range(actions.size)]}"
    kind = "continuous" if actions.space.dtype.kind == "f" else "whole numbers"
    return f"Actions: {kind}, from {actions.space.low.tolist()} to {actions.space.high.tolist()}"


def _estimate(trainer: Trainer, plan: Plan) -> dict[str, Any]:
    settings, stream = trainer.settings, Stream.EVALUATION

    def compile_(evaluator: FittedQ) -> None:
        with contextlib.suppress(NotFusable):
            if settings.backend != "torch":
                fuse(evaluator, evaluator.extras)

    with generators.seeded(stream.integers(settings, 1)[0], torch.device("cpu")), own_torch(1):
        rng = np.random.default_rng(stream.seed(settings))
        return estimate(plan, trainer.learner, rng, compile_)
