"""The gaps are wider in the network, and the task's own in all that a user reads."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import learner_for, random_batch, settings_for, train

import per_dqn
from per_dqn.agents import DQN, losses
from per_dqn.agents.heads import Head
from per_dqn.agents.target_rules import AdvantageLearning, TargetRule
from per_dqn.agents.transfer import LEGAL, Tensors, upload

PAYS = np.array([100.0, 99.0, 90.0, 0.0])  # Two gaps are narrow, and one is wide.
JOB = "steps=2000 agent.lr=0.02 agent.epsilon_end=1 agent.hold_zipf=null agent.batch_size=32"
JOB += " agent.target_every=10 replay=uniform replay.capacity=2000 backend=auto"


class Levers(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(4)

    def __init__(self, mask=None):
        self.info = {} if mask is None else {"action_mask": np.array(mask, np.int8)}

    def reset(self, *, seed=None, options=None):
        return 0, dict(self.info)

    def step(self, action):
        return 0, PAYS[action], True, False, dict(self.info)


class WithoutTheRule(DQN):
    def assess(self, batch):
        values = self.head.pick(self.online(batch.obs), batch.action)
        errors = batch.reward - values
        return errors.abs().detach(), losses.weighted_mean(errors**2, batch.weights), values


def test_a_target_loses_what_its_action_lags_behind_the_best_legal_one_up_to_a_limit():
    values, ones = torch.tensor([[9.0, 5.0, 1.0, -50.0]] * 4), torch.ones(4)
    mask = torch.ones(4, 4, dtype=torch.bool)
    mask[2, 0] = False
    batch = Tensors(values, torch.tensor([0, 2, 2, 3]), ones, values + 1, ones / 2, ones)
    rule, head = (
        AdvantageLearning(TargetRule(), torch.zeros(()), True),
        Head(settings_for("").agent),
    )
    found = rule.targets(batch.with_extras({LEGAL: mask}), head, *[torch.nn.Identity()] * 2)
    assert found.tolist() == [6, 6 - 0.75 * 8, 6 - 0.75 * 4, 6 - 0.75 * 10]


@pytest.mark.parametrize(("agent", "widened"), [(DQN, True), (WithoutTheRule, False)])
def test_q_values_and_their_curve_are_the_tasks(agent, widened):
    run = train(JOB, env=Levers, agent=agent)
    policy = per_dqn.load_policy(run, "last")
    assert policy.q_values(0) == pytest.approx(PAYS, abs=0.3)
    assert run.curves["train/q_value"].dropna().iloc[-1] == pytest.approx(PAYS.mean(), abs=3)
    policy.scaling.widened.zero_()
    assert -np.diff(policy.q_values(0))[0] == pytest.approx(4 if widened else 1, abs=0.5)


def test_with_masks_it_must_be_asked_for_and_q_values_take_the_mask():
    mask = [0, 1, 1, 1]
    env = partial(Levers, mask)
    assert train(env=env).summary["algorithm"]["agent.advantage_learning"] is False
    policy = per_dqn.load_policy(train(f"{JOB} agent.advantage_learning=true", env=env), "last")
    assert policy.q_values(0, mask)[1:] == pytest.approx(PAYS[1:], abs=0.3)
    with pytest.raises(ValueError, match="needs the environment's mask"):
        policy.q_values(0)


def test_a_users_loss_on_the_values_reaches_the_network():
    job = "env=CartPole-v1 backend=torch"
    learner, batch = learner_for(job), random_batch(job, np.random.default_rng(0))
    assert learner.advantage_learning.is_on
    assert learner.assess(learner.prepare(upload(batch, learner.device)))[2].requires_grad


def test_a_run_that_goes_on_without_it_says_so_to_its_policy():
    heir = train("agent.advantage_learning=false", env=Levers, init_from=train(env=Levers))
    assert not per_dqn.load_policy(heir).scaling.widened
