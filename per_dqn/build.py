"""Settings in, objects out."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from per_dqn import plugins
from per_dqn.agents.actor_critic import SAC, TD3, ActorCritic
from per_dqn.agents.dqn import DQN, CategoricalDQN
from per_dqn.agents.exploration import EpsilonGreedy, Explorer, RandomThenNoisy
from per_dqn.agents.learner import Learner
from per_dqn.config import BUILT_IN_NETWORK, DQNSettings, SACSettings, Settings
from per_dqn.envs.episodes import Episodes
from per_dqn.envs.make import make_env
from per_dqn.envs.spaces import (
    Actions,
    ImageObservations,
    Observations,
    actions_for,
    observations_for,
)
from per_dqn.errors import SettingsError
from per_dqn.fused.learner import NotFusable, fuse
from per_dqn.networks.greedy import Greedy, GreedyActor, GreedyQ
from per_dqn.networks.layers import Critic, NoisyLinear, ToFloat
from per_dqn.replay import FrameStorage, Mixed, PrioritizedReplayBuffer, Scheme
from per_dqn.replay.n_step import NStepWindow, Sink
from per_dqn.training.collector import Collector
from per_dqn.training.schedules import Linear

_IMAGE_FEATURES = 128  # What a critic makes of an image before it sees the action.


class Stream(enum.IntEnum):
    """The independent random streams of a run. Stored runs rely on these numbers."""

    TORCH = 0
    REPLAY = 1
    EXPLORATION = 2
    ENVS = 3
    EVALUATION = 4
    LATER_EVALUATION = 5

    def seed(self, settings: Settings, *key: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(settings.seed, spawn_key=(self.value, *key))

    def integers(self, settings: Settings, count: int, *key: int) -> list[int]:
        return (self.seed(settings, *key).generate_state(count) >> 1).tolist()


@dataclass(frozen=True)
class Task:
    """What the agent knows of an environment."""

    observations: Observations
    actions: Actions

    @classmethod
    def of(cls, settings: Settings, observed: gym.Space, acted: gym.Space) -> "Task":
        scaled = settings.preprocess.scale_by_bounds
        return cls(observations_for(observed, scaled), actions_for(acted))

    def episodes(self, env: gym.Env, seed: Any) -> Episodes:
        return Episodes(env, self.observations, self.actions, seed)


def build_policy(settings: Settings, task: Task) -> Greedy:
    agent, size = settings.agent, task.actions.size
    if not isinstance(agent, DQNSettings):
        outputs = 2 * size if isinstance(agent, SACSettings) else size
        return GreedyActor(_reader(settings, task.observations, outputs), size)
    atoms = agent.atoms if agent.categorical else 1
    noise_std = agent.noise_std if agent.noisy else None
    network = _reader(settings, task.observations, size * atoms, atoms=atoms, noise_std=noise_std)
    if agent.noisy and not any(isinstance(module, NoisyLinear) for module in network.modules()):
        raise SettingsError(
            f"agent.noisy=true, but {settings.network.target} has no noisy layers; "
            "set agent.noisy=false"
        )
    support = torch.linspace(agent.v_min, agent.v_max, atoms) if agent.categorical else None
    return GreedyQ(network, support)


def build_learner(settings: Settings, task: Task, device: torch.device) -> tuple[Learner, str]:
    """The learner, and why it has the backend that it has."""
    learner = _torch_learner(settings, task, device)
    reason = "as asked"
    if settings.backend != "torch":
        try:
            if settings.train.compile:
                raise NotFusable("train.compile is on")
            if isinstance(task.observations, ImageObservations):
                raise NotFusable("the fused update does not take images")
            fused = fuse(learner)
        except NotFusable as obstacle:
            if settings.backend == "fused":
                raise SettingsError(
                    f"backend=fused can't run this job: {obstacle}; use backend=torch"
                ) from None
            reason = str(obstacle)
        else:
            return fused, "an MLP on the CPU; a test batch matches autograd"
    if settings.train.compile:
        learner.compile()
    return learner, reason


def build_replay(settings: Settings, task: Task) -> PrioritizedReplayBuffer:
    replay = settings.replay
    own = replay.model_dump(include={"eps", "clip", "kappa"}, exclude_unset=True)
    offered = {"alpha": settings.alpha, **own}
    # A user's scheme inherits the keys of the config that it replaces, and need not take them.
    required = own if replay.target.startswith("per_dqn.") else {}
    scheme = plugins.constructor("replay", replay, Scheme, offered, required)()
    if replay.uniform_mix:
        scheme = Mixed(scheme, uniform=replay.uniform_mix)
    storage = None
    if isinstance(task.observations, ImageObservations):
        in_flight = settings.num_envs * (settings.agent.n_step + 2) * task.observations.shape[0]
        storage = FrameStorage(window=max(2048, in_flight))
    _rehearse(PrioritizedReplayBuffer(2, scheme))
    seed = Stream.REPLAY.seed(settings)
    return PrioritizedReplayBuffer(
        replay.capacity, scheme, seed, storage=storage, update_every=replay.update_every
    )


def build_collector(
    settings: Settings,
    task: Task,
    learner: Learner,
    sink: Sink,
    epsilon: Callable[[int], float] | None = None,
    key: tuple[int, ...] = (),
) -> Collector:
    """`epsilon` replaces the schedule, and `key` selects other random streams."""
    agent, indices = settings.agent, range(settings.num_envs)
    seed = Stream.EXPLORATION.seed(settings, *key)
    explorer: Explorer
    if isinstance(agent, DQNSettings):
        duration = agent.epsilon_fraction * settings.horizon
        epsilon = epsilon or Linear(agent.epsilon_start, agent.epsilon_end, duration).at
        explorer = EpsilonGreedy(
            learner.act, task.actions.size, epsilon, agent.hold_zipf, settings.num_envs, seed
        )
    else:
        assert isinstance(learner, ActorCritic)
        starts = settings.train.learning_starts
        explorer = RandomThenNoisy(learner.explore, task.actions.size, starts, seed)
    envs = [task.episodes(make_env(settings), Stream.ENVS.seed(settings, *key, i)) for i in indices]
    windows = [NStepWindow(agent.n_step, agent.gamma, sink) for _ in indices]
    return Collector(envs, windows, explorer, settings.preprocess.clip_rewards)


def _torch_learner(settings: Settings, task: Task, device: torch.device) -> Learner:
    agent, bfloat16 = settings.agent, settings.train.precision == "bfloat16"
    if bfloat16 and not isinstance(task.observations, ImageObservations):
        raise SettingsError("train.precision=bfloat16 is for image observations; use float32")
    if settings.network.conv is not None and not isinstance(task.observations, ImageObservations):
        raise SettingsError(f"network.conv is for images, which {settings.env} does not give")
    policy = build_policy(settings, task)
    if isinstance(agent, DQNSettings):
        assert isinstance(policy, GreedyQ)
        return (CategoricalDQN if agent.categorical else DQN)(policy, agent, device, bfloat16)
    assert isinstance(policy, GreedyActor)
    critics = [_critic(settings, task) for _ in range(agent.critics)]
    if isinstance(agent, SACSettings):
        return SAC(policy, critics, agent, device, bfloat16)
    return TD3(policy, critics, agent, device, bfloat16)


def _critic(settings: Settings, task: Task) -> Critic:
    observations = task.observations
    encoder: nn.Module = ToFloat()
    features = observations.shape[0]
    if isinstance(observations, ImageObservations):
        encoder, features = _reader(settings, observations, _IMAGE_FEATURES), _IMAGE_FEATURES
    return Critic(encoder, _network(settings, (features + task.actions.size,), 1))


def _reader(settings: Settings, observations: Observations, outputs: int, **head: Any) -> nn.Module:
    """A network that takes observations as they are stored."""
    network = _network(settings, observations.shape, outputs, **head)
    if isinstance(observations, ImageObservations):
        # A user's network may call `view`, which fails on channels-last memory.
        channels_last = settings.network.target == BUILT_IN_NETWORK
        return nn.Sequential(ToFloat(observations.gain, channels_last), network)
    return network if observations.dtype == np.float32 else nn.Sequential(ToFloat(), network)


def _network(settings: Settings, shape: tuple[int, ...], outputs: int, **head: Any) -> nn.Module:
    section = settings.network
    offered = {"hidden": section.hidden, "dueling": section.dueling, "conv": section.conv, **head}
    network = plugins.constructor("network", section, nn.Module, offered)(shape, outputs)
    if section.target != BUILT_IN_NETWORK:
        with torch.no_grad():
            found = tuple(network.eval()(torch.zeros(2, *shape)).shape)
        if found != (2, outputs):
            raise SettingsError(
                f"network._target_={section.target} must map {(2, *shape)} to {(2, outputs)}, "
                f"but gave {found}"
            )
    return network


def _rehearse(replay: PrioritizedReplayBuffer) -> None:
    """Compile the scheme's kernels, and show up a broken scheme, before the run begins."""
    replay.add(0.0, 0, 0.0, 0.0, 0.0)
    replay.update_priorities(replay.sample(2).ids, np.ones(2))
    replay.probabilities()
