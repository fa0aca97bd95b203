"""Which policy ships, and what is reported of it."""

import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import events, final_state, train

import per_dqn
from per_dqn import load_policy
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
            bias[:2] = torch.tensor([99.0, 0.0] if step < 150 else [0.0, 99.0])

    monkeypatch.setattr(Trainer, "learn", learn)


def test_an_earlier_policy_ships_if_it_wins_on_fresh_episodes():
    run = train(JOB, env=lambda: Choice(first=1.0, noise=3.0))  # Only pairs can tell them apart.
    assert (run.summary["best_step"], load_policy(run).act([1.0])) == (100, 0)
    assert load_policy(run, "last").act([1.0]) == 1
    low, high = run.summary["best_interval"]
    assert low < 1 < high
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
    run = train(JOB, env=lambda: Choice(first=-2.0), eval_env=lambda: Choice(1.0, noise=1e-4))
    curves = events(run.run_dir)
    assert np.round(curves["eval/return"], 2).tolist() == [[100, 1], [200, 0], [300, 0]]
    assert curves["eval/train_env_return"] == [(100, -2), (200, 0), (300, 0)]
    assert (run.summary["best_step"], round(run.best_return, 2)) == (100, 1)


class Cover(Choice):
    """Action 0 pays 1, but once, early in training, it loses 3,000."""

    losses = 0

    def step(self, action):
        lost = action == 0 and self.losses < 1 and self.np_random.random() < 0.05
        type(self).losses += lost
        return np.ones(1, np.float32), float(action == 0) - 3001 * lost, True, False, {}


def test_episodes_without_a_loss_that_training_has_met_settle_nothing(capsys, monkeypatch):
    monkeypatch.setattr(Cover, "losses", 0)
    run = train(JOB, env=Cover)
    assert (run.summary["seen"]["low"], events(run.run_dir)["eval/return"][0]) == (-3000, (100, 1))
    assert (run.summary["best_step"], load_policy(run).act([1.0])) == (300, 1)
    assert run.summary["best_interval"][0] < -1000
    said = str(per_dqn.evaluate(run, env=Cover, rule=lambda obs: 0))
    assert re.search(r"can't tell them apart; about \d\d,\d+ would", said)
    assert "allows for a return of -3000.00" in said


class Sure(Choice):
    def step(self, action):
        return np.ones(1, np.float32), 0.003 * (action == 0), True, False, {}


@pytest.mark.parametrize(
    "draw",
    [
        lambda env: env.np_random.random(),
        lambda env: np.random.rand(),
        lambda env: env.own.random(),
    ],
)
def test_a_task_that_draws_is_not_exact_although_its_rare_event_has_never_come(draw):
    class Rare(Sure):
        def reset(self, *, seed=None, options=None):
            if "own" in draw.__code__.co_names:
                self.own = np.random.default_rng(seed)
            return super().reset(seed=seed)

        def step(self, action):
            draw(self)
            return super().step(action)

    assert train(JOB, env=Rare).summary["best_basis"] is None


def test_a_tabular_task_without_slipping_is_exact():
    run = train(
        "env=FrozenLake-v1 +env_kwargs.is_slippery=false eval.episodes=2 eval.max_steps=null"
    )
    assert run.summary["best_basis"] == "exact"


def test_a_deterministic_task_is_exact_and_its_collapse_is_seen():
    run = train(JOB, env=Sure)
    assert (run.summary["best_step"], run.summary["best_basis"]) == (100, "exact")
    said = str(per_dqn.evaluate(run, env=Sure, rule=lambda obs: 1))
    assert "0.0030 (exact: every episode was the same), so the policy is better" in said


def test_a_task_that_fails_now_and_then_is_not_called_exact():
    class Fickle(Choice):
        def step(self, action):
            return np.ones(1, "f"), float(action and self.np_random.random() > 0.1), True, False, {}

    summary = train(f"{JOB} eval.episodes=2 seed=1", env=Fickle).summary
    assert (summary["final_return"], summary["final_basis"]) == (1, None)
    assert summary["final_interval"] == pytest.approx([0.025**0.5, 1], abs=0.03)  # Clopper-Pearson.


@pytest.mark.parametrize(("where_it_trains", "best_step"), [(-1.0, 300), (1.0, 100)])
def test_a_backtest_on_one_history_is_one_sample(where_it_trains, best_step):
    def backtest():
        return Choice(first=5.0)

    run = train(JOB, env=lambda: Choice(where_it_trains, noise=1.0), eval_env=backtest)
    assert (run.summary["best_step"], run.summary["best_interval"]) == (best_step, None)
    said = str(per_dqn.evaluate(run, env=backtest, rule=lambda obs: int(best_step == 100)))
    assert "(one sample: every episode was the same), so these episodes can't tell" in said


def test_the_evaluation_that_stops_a_run_is_not_its_reported_return():
    run = train(f"{JOB} eval.stop_at=-99", env=lambda: Choice(noise=1.0))
    assert run.summary["best_step"] == run.summary["steps"] == 100
    assert run.best_return != run.final_return
