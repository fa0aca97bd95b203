"""Greedy episodes, on an environment and seeds of their own."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence

import gymnasium as gym
import numpy as np
import torch

from per_dqn.agents.exploration import Act
from per_dqn.envs.episodes import Episodes

_LONGEST_EPISODE = 27_000  # Atari's half hour.


def step_limit(env: gym.Env, max_steps: int | None) -> int:
    """Evaluation must end even where the environment never does."""
    return max_steps or (env.spec and env.spec.max_episode_steps) or _LONGEST_EPISODE


def evaluate(
    env: Episodes,
    act: Act,
    seeds: Sequence[int],
    max_steps: int | None,
    watch: Callable[[int], None] = lambda episode: None,
) -> list[float]:
    """One return for each seed. `watch` is called at every state, with the episode's number."""
    limit = step_limit(env.env, max_steps)
    returns = []
    with _global_streams_kept():
        for episode, seed in enumerate(seeds):
            env.reset(seed)
            over = False
            watch(episode)
            while not over and env.length < limit:
                _, _, over = env.step(act([env.obs])[0])
                watch(episode)
            returns.append(env.score)
    return returns


@contextlib.contextmanager
def _global_streams_kept() -> Iterator[None]:
    """A user's environment or network may draw from the global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
