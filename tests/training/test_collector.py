import gymnasium as gym
import numpy as np
import pytest
from helpers import plain
from toys import Counting

from per_dqn.agents.exploration import EpsilonGreedy, Explorer
from per_dqn.envs.arcade import LIFE_LOST
from per_dqn.envs.episodes import Episodes
from per_dqn.replay import Field, FrameStorage, PrioritizedReplayBuffer, Stage, Uniform
from per_dqn.replay.n_step import NStepWindow
from per_dqn.training.collector import Collector


def collect(envs, steps, n=1, gamma=0.5, storage=None, clip_rewards=False, explorer=None):
    """Every stored transition, in order, and the finished episodes."""
    buffer = PrioritizedReplayBuffer(100, Uniform(), storage=storage)
    collector = Collector(
        [Episodes(env, seed=0) for env in envs],
        [NStepWindow(n, gamma, buffer.add) for _ in envs],
        explorer or EpsilonGreedy(None, 2, lambda step: 1.0, None, len(envs), 0),
        clip_rewards=clip_rewards,
        cut_returns=explorer is not None,
    )
    for step in range(1, steps + 1):
        collector.step(step)
    return buffer.sample(len(buffer)), [episode[:3] for episode in collector.finished]


@pytest.mark.parametrize(("shape", "storage"), [((1,), None), ((2, 8, 8), FrameStorage())])
def test_a_time_limit_is_not_terminal(shape, storage):
    batch, _ = collect([Counting(3, shape=shape)], steps=4, storage=storage)
    assert batch.obs.reshape(4, -1)[:, 0].tolist() == [0, 1, 2, 0]
    assert batch.next_obs.reshape(4, -1)[:, 0].tolist() == [1, 2, 3, 1]
    assert batch.discount.tolist() == [0.5] * 4


def test_environments_of_different_lengths_side_by_side():
    batch, finished = collect([Counting(2), Counting(3)], steps=13)
    assert len(batch.obs) == 13
    np.testing.assert_array_equal(batch.next_obs, batch.obs + 1)
    assert finished == [(3, 3, 2), (6, 7, 3), (7, 3, 2), (11, 3, 2), (12, 7, 3)]


@pytest.mark.parametrize(
    ("terminates", "discounts"), [(False, [0.125, 0.25, 0.5]), (True, [0] * 3)]
)
def test_n_step_returns_at_the_end_of_an_episode(terminates, discounts):
    batch, _ = collect([Counting(3, terminates)], steps=3, n=3)
    assert batch.reward.tolist() == [3, 4, 4]
    assert batch.discount.tolist() == discounts
    assert batch.next_obs.ravel().tolist() == [3, 3, 3]


def test_n_step_returns_in_mid_episode():
    batch, _ = collect([Counting(9)], steps=3, n=2)
    assert (batch.reward.tolist(), batch.next_obs.ravel().tolist()) == ([2, 4], [2, 3])
    assert batch.discount.tolist() == [0.25, 0.25]


def test_rewards_are_clipped_for_learning_only():
    batch, finished = collect([Counting(3)], steps=3, clip_rewards=True)
    assert (batch.reward.tolist(), finished[0][1]) == ([1, 1, 1], 7)
    costly = gym.wrappers.TransformReward(Counting(3), lambda reward: -reward / 2)
    assert collect([costly], steps=3, clip_rewards=True)[0].reward.tolist() == [-0.5, -1, -1]


def test_each_environment_has_a_window_of_its_own():
    batch, _ = collect([Counting(9), Counting(9)], steps=6, n=2)
    assert (batch.reward.tolist(), batch.obs.ravel().tolist()) == ([2, 2, 4, 4], [0, 0, 1, 1])


class Scripted(Explorer):
    """An explorer that strays at its third step."""

    def __init__(self):
        self.ended = []

    def act(self, observations, step, masks):
        self.step = step
        return [0] * len(observations)

    def strayed(self, index):
        return self.step == 3

    def episode_ended(self, index):
        self.ended.append((self.step, index))


def test_no_return_reaches_past_an_exploring_action():
    batch, _ = collect([Counting(4)], steps=4, n=3, explorer=Scripted())
    assert batch.reward.tolist() == [1 + 2 / 2, 2, 4 + 8 / 2, 8]
    assert batch.next_obs.ravel().tolist() == [2, 2, 4, 4]


def test_the_explorer_hears_of_each_episodes_end():
    collect([Counting(3), Counting(1)], steps=6, explorer=(explorer := Scripted()))
    assert explorer.ended == [(1, 1), (3, 1), (5, 0), (5, 1)]


def test_a_lost_life_ends_the_return_but_not_the_game():
    class LosesALife(Counting):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {LIFE_LOST: outcome[0][0] == 1}

    batch, finished = collect([LosesALife(3)], steps=3, n=2)
    assert batch.discount.tolist() == [0, 0.25, 0.5]
    assert finished == [(3, 7, 3)]


class Refilling(Counting):
    """Has one info, and one array in that."""

    def __init__(self):
        super().__init__(3)
        self._info = {"count": self._obs}

    def step(self, action):
        return *super().step(action)[:4], self._info


class Count(Field):
    name, shape, fails_at = "tally", (1,), None

    def read(self, env):
        assert env.length != self.fails_at
        return env.info["count"]


def collector_for(field, stage=lambda window: window, envs=1):
    buffer = PrioritizedReplayBuffer(100, Uniform())
    stages = [stage(NStepWindow(3, 0.5, buffer.add, [field])) for _ in range(envs)]
    explorer = EpsilonGreedy(None, 2, lambda step: 1.0, None, envs, 0)
    episodes = [Episodes(Refilling(), seed=0) for _ in range(envs)]
    return Collector(episodes, stages, explorer, [field]), buffer


def test_what_is_kept_of_an_info_does_not_change_with_it():
    collector, buffer = collector_for(Count())
    for step in range(1, 5):
        collector.step(step)
    assert buffer.sample(3).extras["tally"].ravel().tolist() == [1, 2, 3]
    assert collector.finished[0].info["count"].tolist() == [3]


def test_episodes_are_numbered_as_they_begin():
    collector, _ = collector_for(Count(), envs=2)
    for step in range(1, 6):
        collector.step(step)
    restored, _ = collector_for(Count(), envs=2)
    restored.load_state_dict(collector.state_dict())
    restored.step(6)
    assert [env.episode for env in restored.envs] == [2, 3]


@pytest.mark.parametrize(
    ("fault", "missed"), [("field", True), ("unchanged stage", True), ("other stage", False)]
)
def test_a_step_that_was_not_stored_is_taken_back(fault, missed):
    class Failing(Stage):
        unchanged = fault == "unchanged stage"

        def push(self, obs, *rest, **extras):
            assert obs != 1
            super().push(obs, *rest, **extras)

    field = Count()
    field.fails_at = 2 if fault == "field" else None
    broken, _ = collector_for(field, Failing)
    broken.step(1)
    with pytest.raises(AssertionError):
        broken.step(2)
    assert broken.missed_step == missed
    (resumed, _), (whole, _) = collector_for(Count()), collector_for(Count())
    assert resumed.load_state_dict(broken.state_dict()) == []
    resumed.step(2)
    whole.step(1)
    whole.step(2)
    assert (plain(resumed.state_dict()) == plain(whole.state_dict())) == missed
