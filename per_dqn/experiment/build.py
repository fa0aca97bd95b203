"""Settings in, objects out."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from per_dqn.agents.learner import Learner, agent_class
from per_dqn.config import Settings, targets
from per_dqn.config.given import Given
from per_dqn.config.streams import Stream
from per_dqn.envs.episodes import Episodes
from per_dqn.envs.fleet import Fleet
from per_dqn.envs.goals import Goals
from per_dqn.envs.observations import VectorObservations
from per_dqn.envs.task import Task
from per_dqn.errors import SettingsError
from per_dqn.replay import (
    Batch,
    Field,
    FrameStorage,
    Mixed,
    PrioritizedReplayBuffer,
    Scheme,
    Stage,
)
from per_dqn.replay.bit_storage import BitStorage
from per_dqn.replay.demonstrations import DemonstrationBuffer
from per_dqn.replay.fields import Demo, Mask, NextMask
from per_dqn.replay.hindsight import Hindsight
from per_dqn.replay.n_step import NStepWindow, Sink
from per_dqn.replay.schemes import fields_of
from per_dqn.replay.storage import Storage
from per_dqn.training import calibration
from per_dqn.training.callbacks import Callback, StopAt
from per_dqn.training.collector import Collector
from per_dqn.training.trackers import TRACKERS


def build_learner(settings: Settings, task: Task, device: torch.device) -> Learner:
    """The agent, on torch."""
    if isinstance(task.observations, VectorObservations):
        if settings.train.precision == "bfloat16":
            raise SettingsError("train.precision=bfloat16 is for image observations; use float32")
        if settings.network.conv is not None:
            raise SettingsError(f"network.conv is for images, which {settings.env} does not give")
    agent_class(settings)
    return targets.constructor("agent", settings.agent, Learner)(settings, task, device)


def build_replay(settings: Settings, task: Task) -> PrioritizedReplayBuffer:
    replay = settings.replay
    own = replay.model_dump(include={"eps", "clip", "kappa", "omega"}, exclude_unset=True)
    offered = {"alpha": settings.alpha, **own}
    # A user's scheme inherits the keys of the config that it replaces, and need not take them.
    required = own if replay.target.startswith("per_dqn.") else {}
    scheme = targets.constructor("replay", replay, Scheme, offered, required)()
    if replay.uniform_mix:
        scheme = Mixed(scheme, uniform=replay.uniform_mix)
    storage: Storage | None = None
    if task.observations.binary:
        storage = BitStorage()
    elif not isinstance(task.observations, VectorObservations):
        in_flight = settings.num_envs * (settings.agent.n_step + 2) * task.observations.shape[0]
        storage = FrameStorage(window=max(2048, in_flight))
    _rehearse(PrioritizedReplayBuffer(2, scheme))
    seed = Stream.REPLAY.seed(settings)
    make: Callable[..., PrioritizedReplayBuffer] = PrioritizedReplayBuffer
    if settings.demos:
        make = functools.partial(DemonstrationBuffer, bonus=settings.imitation.priority_bonus)
    return make(replay.capacity, scheme, seed, storage=storage, update_every=replay.update_every)


def build_fields(settings: Settings, task: Task, recorded: bool = False) -> list[Field]:
    """Everything that a transition holds beyond the usual five."""
    fields = [*calibration.fields(settings), *[NextMask(task.actions.size)] * task.masked]
    if (
        task.masked
        and settings.agent.kind == "dqn"
        and (settings.agent.munchausen or settings.demos)
    ):
        fields.append(Mask(task.actions.size))
    if settings.demos:
        fields.append(Demo(recorded))
    fields += fields_of(targets.locate("replay._target_", settings.replay.target, Scheme))
    for entry in settings.replay.fields:
        field = targets.constructor("replay.fields", entry, Field, {"task": task})()
        name = getattr(field, "name", "")
        if not name.isidentifier() or hasattr(Batch, name) or name in [f.name for f in fields]:
            raise SettingsError(f"replay.fields: {entry.target} needs a name of its own: {name!r}")
        fields.append(field)
    return fields


def build_stages(
    settings: Settings, task: Task, sink: Sink, fields: Sequence[Field]
) -> tuple[Stage, NStepWindow]:
    """The first of one environment's stages, and the last."""
    stage: Stage
    stage = window = NStepWindow(settings.agent.n_step, settings.agent.gamma, sink, fields)
    for entry in reversed(settings.replay.stages):
        stage = targets.constructor("replay.stages", entry, Stage, {"task": task})(stage)
    return stage, window


def build_collector(
    settings: Settings,
    learner: Learner,
    fleet: Fleet,
    sink: Sink,
    warn: Callable[[str], None],
    epsilon: Callable[[int], float] | None = None,
    key: tuple[int, ...] = (),
) -> Collector:
    """`epsilon` replaces the schedule, and `key` selects other random streams."""
    task = learner.task
    explorer = learner.build_explorer(settings, Stream.EXPLORATION.seed(settings, *key), epsilon)
    fields = build_fields(settings, task)
    with fleet.blame_sharing():
        envs = [
            Episodes(env, task, Stream.ENVS.seed(settings, *key, index), warn)
            for index, env in enumerate(fleet.for_training())
        ]
    stages = []
    for index, env in enumerate(envs):
        stage, window = build_stages(settings, task, sink, fields)
        if settings.hindsight:
            goals = Goals(env, settings.preprocess.clip_rewards, warn)
            seed = Stream.HINDSIGHT.seed(settings, *key, index)
            stage = Hindsight(stage, window, goals, settings.hindsight, seed)
        stages.append(stage)
    begin = fleet.begin if settings.env_workers else None
    return Collector(settings, envs, stages, explorer, fields, begin)


def build_callbacks(settings: Settings, given: Given) -> list[Callback]:
    callbacks = [targets.constructor("callbacks", each, Callback)() for each in settings.callbacks]
    for callback in given.callbacks:
        if not isinstance(callback, Callback):
            raise SettingsError(f"callbacks takes instances of per_dqn.Callback, not {callback!r}")
    if settings.tracker:
        callbacks.append(TRACKERS[settings.tracker]())
    if settings.eval.stop_at is not None:
        callbacks.append(StopAt(settings.eval.stop_at))
    return [*callbacks, *given.callbacks]


def _rehearse(replay: PrioritizedReplayBuffer) -> None:
    """Compile the scheme's kernels, and show up a broken scheme, before the run begins."""
    blanks = {field.name: np.zeros(field.shape, field.dtype) for field in fields_of(replay.scheme)}
    replay.add(0.0, 0, 0.0, 0.0, 0.0, **blanks)
    replay.update_priorities(replay.sample(2).ids, np.ones(2))
    replay.probabilities()
