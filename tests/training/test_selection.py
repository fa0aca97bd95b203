"""Which policy ships, and what is reported of it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import events, final_state, train

import per_dqn
from per_dqn import load_policy
from per_dqn.training.intervals import mean_interval
from per_dqn.training.loop import Trainer

JOB = "eval.every=100 eval.episodes=3 network.dueling=false backend=torch"


class Choice(gym.Env):
    """One step. Action 0 pays `first` and action 1 pays 0, give or take `noise`.

    On the seeds in `lucky`, action 0 pays 10 more.
    """

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, first=0.0, noise=0.0, lucky=()):
        self._first, self._noise, self._lucky = first, noise, lucky

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._bonus = 10.0 * (seed in self._lucky)
        return np.ones(1, np.float32), {}

    def step(self, action):
        reward = (self._first + self._bonus) * (action == 0) + self._noise * self.np_random.normal()
        return np.ones(1, np.float32), reward, True, False, {}


@pytest.fixture(autouse=True)
def _action_0_until_step_150_and_then_action_1(monkeypatch):
    def learn(trainer, batch_size, step):
        with torch.no_grad():
            *_, bias = trainer.learner.policy.parameters()
            bias.copy_(torch.tensor([99.0, 0.0] if step < 150 else [0.0, 99.0]))

    monkeypatch.setattr(Trainer, "learn", learn)


def test_an_earlier_policy_ships_if_it_wins_on_fresh_episodes():
    run = train(JOB, env=lambda: Choice(first=1.0, noise=3.0))  # Only pairs can tell them apart.
    assert (run.summary["best_step"], load_policy(run).act([1.0])) == (100, 0)
    assert load_policy(run, "last").act([1.0]) == 1
    low, high = run.summary["best_interval"]
    assert low < 1 < high
    assert run.best_return == pytest.approx((low + high) / 2)
    assert run.best_return != pytest.approx(dict(events(run.run_dir)["eval/return"])[100])


def test_the_last_ships_if_the_earlier_was_only_lucky():
    seeds = []

    class Noting(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    train(JOB, env=Choice, wrappers=[Noting])
    evaluated = {seed for seed in seeds if seeds.count(seed) >= 3}
    run = train(JOB, env=lambda: Choice(first=-1.0, lucky=evaluated))
    assert events(run.run_dir)["eval/return"] == [(100, 9), (200, 0), (300, 0)]
    assert (run.summary["best_step"], run.best_return, load_policy(run).act([1.0])) == (300, 0, 1)


def test_the_contest_leaves_no_trace_in_a_run_that_is_extended():
    def env():
        return Choice(first=1.0, noise=3.0)

    short = train(f"{JOB} train.horizon=400", env=env)
    longer = per_dqn.train(resume=short, steps=400, env=env)
    whole = train(f"{JOB} steps=400", env=env)
    assert final_state(longer.run_dir) == final_state(whole.run_dir)
    assert longer.best_return == whole.best_return


def test_the_held_out_environment_decides_and_both_returns_are_shown():
    run = train(JOB, env=lambda: Choice(first=-2.0), eval_env=lambda: Choice(first=1.0))
    curves = events(run.run_dir)
    assert curves["eval/return"] == [(100, 1), (200, 0), (300, 0)]
    assert curves["eval/train_env_return"] == [(100, -2), (200, 0), (300, 0)]
    assert (run.summary["best_step"], run.best_return) == (100, 1)


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (10, 2.262), (1001, 1.962)])
def test_intervals_are_students(count, t):
    values = np.arange(count) ** 2.0
    reach = t * values.std(ddof=1) / count**0.5
    assert mean_interval(values) - values.mean() == pytest.approx([-reach, reach], rel=3e-4)
    assert mean_interval([1.0]) is None
