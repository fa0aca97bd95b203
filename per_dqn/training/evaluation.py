"""Greedy episodes, on seeds of their own."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence

import gymnasium as gym
import numpy as np
import torch

from per_dqn.agents.exploration import Act
from per_dqn.agents.learner import Learner
from per_dqn.config import Settings
from per_dqn.config.streams import Stream
from per_dqn.envs.episodes import Episodes
from per_dqn.envs.fleet import Fleet
from per_dqn.training.collector import FinishedEpisode

_LONGEST_EPISODE = 27_000  # Atari's half hour.

Watch = Callable[[int], None]  # Called at every state, with the episode's number.


def step_limit(env: gym.Env, max_steps: int | None) -> int:
    """Evaluation must end even where the environment never does."""
    return max_steps or (env.spec and env.spec.max_episode_steps) or _LONGEST_EPISODE


def evaluate(
    env: Episodes, act: Act, seeds: Sequence[int], limit: int, watch: Watch = lambda episode: None
) -> list[FinishedEpisode]:
    """One episode for each seed, of at most `limit` steps."""
    played = []
    with _global_streams_kept():
        for episode, seed in enumerate(seeds):
            env.reset(seed)
            over = False
            watch(episode)
            while not over and env.length < limit:
                _, _, over = env.step(act([env.obs], None if env.mask is None else [env.mask])[0])
                watch(episode)
            played.append(FinishedEpisode(0, env.score, env.length, dict(env.info)))
    return played


class Evaluator:
    """A run's evaluations: on an instance of their own, or on `lent` between its episodes."""

    def __init__(self, settings: Settings, learner: Learner, fleet: Fleet) -> None:
        self._learner, self._fleet = learner, fleet
        self._seed = Stream.EVALUATION.seed(settings)
        self._seeds = Stream.EVALUATION.integers(settings, settings.eval.episodes)
        self._limit = step_limit(fleet.first, settings.eval.max_steps)
        self._env: Episodes | None = None
        self.lent: Episodes | None = None

    def open(self) -> Episodes:
        if self._env is None:
            with _global_streams_kept():
                self._env = Episodes(self._fleet.for_evaluation(), self._learner.task, self._seed)
        return self._env

    @property
    def ready(self) -> bool:
        return self.lent is None or self.lent.length == 0

    def play(self, watch: Watch) -> list[FinishedEpisode]:
        try:
            with self._learner.without_noise():
                return evaluate(self.open(), self._learner.act, self._seeds, self._limit, watch)
        finally:
            # Only the last evaluation breaks into an episode, and no step follows that one.
            if self.lent is not None and self.ready:
                self.lent.reset(self.lent.seed)


@contextlib.contextmanager
def _global_streams_kept() -> Iterator[None]:
    """A user's environment or network may draw from the global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
