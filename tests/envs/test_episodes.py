"""Replaying an episode on resume, which may send actions to a real system."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from neighbours import Plain

from per_dqn.envs import episodes as module
from per_dqn.envs.episodes import Episodes
from per_dqn.errors import EnvError


def saved_after(steps):
    episodes = Episodes(Plain(None), seed=0)
    for step in range(steps):
        episodes.step(step % 2)
    return episodes.state_dict()


@given(st.integers(0, 12), st.booleans())
def test_nothing_is_sent_after_the_first_difference(differs_at, in_reward):
    class Drifting(Plain):
        def look(self):
            self._pay = 1.0 + (in_reward and self.time == differs_at)
            return self.time + (not in_reward and self.time == differs_at) / 2

    env = Drifting(None)
    restored = Episodes(env, seed=1)
    exact = differs_at > 10 or (in_reward and differs_at == 0)
    assert restored.load_state_dict(saved_after(10)) == exact
    assert env.actions == [step % 2 for step in range(10 if exact else differs_at)]
    assert restored.length == (10 if exact else 0)


def test_a_nondeterministic_environment_is_not_replayed():
    env = gym.make(gym.envs.registration.EnvSpec("Real-v0", Plain, nondeterministic=True))
    assert not Episodes(env).load_state_dict(saved_after(10))
    assert env.unwrapped.actions == []


def test_a_replay_that_cannot_succeed_is_skipped(monkeypatch):
    monkeypatch.setattr(module, "_LONGEST_REPLAY", 10)
    for steps, sent in (10, 10), (11, 0):
        env = Plain(None)
        assert Episodes(env).load_state_dict(saved_after(steps)) == bool(sent)
        assert len(env.actions) == sent


def test_a_long_replay_shows_progress():
    said = []
    for steps in 100, 10_000:
        assert Episodes(Plain(None), say=said.append).load_state_dict(saved_after(steps))
    assert said[0] == "Replaying the open episode: step 0 of 10,000"


def test_the_spaces_are_those_that_hold_after_a_reset():
    class Settling(Plain):
        sizes = iter([5, 5, 6])

        def reset(self, **options):
            self.action_space = spaces.Discrete(next(self.sizes))
            return super().reset(**options)

    episodes = Episodes(Settling())
    episodes.reset()
    assert episodes.task.actions.size == 5
    with pytest.raises(EnvError, match="has changed its spaces"):
        episodes.reset()


def test_an_error_in_reset_brings_no_further_reset():
    class Failing(Plain):
        resets = 0

        def reset(self, *, seed=None, options=None):
            self.resets += 1
            return np.ones(2).reshape(3)

    env = Failing()
    with pytest.raises(ValueError, match="reshape"):
        Episodes(env)
    assert env.resets == 1
