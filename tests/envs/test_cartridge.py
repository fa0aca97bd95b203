import sys

import numpy as np
import pytest
from helpers import settings_for

from per_dqn.envs.make import make_env


def episodes(env, seeds):
    """Each is cut short, with some action still held."""
    for seed in seeds:
        yield env.reset(seed=seed)[0].tobytes()
        for action in np.random.default_rng(seed).integers(1, env.action_space.n, size=12):
            obs, *outcome = env.step(action)
            yield obs.tobytes(), outcome[:3], env.unwrapped.ale.getRAM().tobytes()


@pytest.mark.parametrize("game", ["Breakout-v5 atari.sticky_actions=0.9 atari.noop_max=0"])
def test_episodes_are_those_that_reloading_the_rom_gives(game):
    quick, reloading = (make_env(settings_for(f"env=ALE/{game}")) for _ in range(2))
    del reloading.unwrapped.load_game
    assert list(episodes(quick, range(2))) == list(episodes(reloading, range(2)))
    if sys.platform == "linux":  # Other C++ libraries may write a generator in another way.
        quick.unwrapped.load_game._load = None
    assert list(episodes(quick, range(2, 5))) == list(episodes(reloading, range(2, 5)))
