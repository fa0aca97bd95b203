"""The conservative parts, with a cloned rule that is set by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from per_dqn.agents import conservative
from per_dqn.agents.transfer import NEXT_LEGAL, Tensors
from per_dqn.config import validate
from per_dqn.envs.task import Task
from per_dqn.fused import fuse
from per_dqn.job import parts
from per_dqn.replay import Batch


def learner_with(kind, actions, outputs):
    """The rule's outputs are the same in every state, and the TD errors' size is 2."""
    agent = {"kind": kind, "conservatism": 0.1, "batch_size": 3}
    off = {"observations": False, "values": False}
    values = {"env": "none", "agent": agent, "normalize": off, "network": {"hidden": [8]}}
    task = Task(spaces.Box(-1, 1, (2,)), actions)
    learner = parts.build_learner(validate(values), task, torch.device("cpu"))
    part = learner.parts[-1]
    with torch.no_grad():
        part.rule[-1].weight.zero_()
        part.rule[-1].bias.copy_(torch.tensor(outputs))
        part.error.fill_(2.0)
    return learner, part


def dqn():
    return learner_with("dqn", spaces.Discrete(3), np.log([0.8, 0.199, 0.001]).tolist())


def td3():
    return learner_with("td3", spaces.Box(-1, 1, (1,)), [0.1, math.log(0.08 / 0.92)])


def batch_of(action):
    obs, ones = np.zeros((3, 2), np.float32), np.ones(3, np.float32)
    return Batch(obs, action, ones, obs + 1, ones / 2, ones, np.arange(3))


def test_a_rare_action_pays_less_and_an_untried_one_is_barred():
    _, part = dqn()
    batch = part.transform(Tensors(*map(torch.from_numpy, tuple(batch_of(np.arange(3)))[:6])), 0)
    doubts = [0, 0.199**-0.5 - 0.8**-0.5, 0.008**-0.5 - 0.8**-0.5]
    assert batch.reward.tolist() == pytest.approx([1 - 0.1 * 2 * each for each in doubts], 1e-4)
    assert batch.extras[NEXT_LEGAL].tolist() == [[True, True, False]] * 3

    part._values = lambda obs: torch.tensor([[30.0, 40, 35]] * 3)
    _, loss = part.add_loss(batch, torch.full((3,), 2.0), torch.zeros(()))
    shortfall, cloning = 35 - (40 - 5 * 2), -np.log([0.8, 0.199, 0.001]).mean()
    assert loss.item() == pytest.approx(5 * 2 * shortfall + cloning, 1e-4)


def test_an_actor_pays_for_its_distance_in_the_rules_deviations():
    _, part = td3()  # The rule's median is 0.1, and its deviation 0.1.
    action = torch.tensor([[0.1], [0.3], [-0.4]])
    part._act = lambda obs: action
    beyond = 5 - conservative._FARTHEST
    penalties = np.array([0, 2 * 0.1 * 2**2, 2 * (0.1 * 5**2 + 5 * beyond)])
    found = part.objective(torch.zeros(3, 2), action, torch.full((3,), 7.0))
    assert found.tolist() == pytest.approx(0.1**2 * (7 - penalties), abs=1e-5)


def test_it_pays_more_at_the_edge_of_the_log():
    _, part = td3()
    part._act = lambda obs: torch.full((3, 1), 0.1)
    part._is_scaled = True
    obs = torch.tensor([[0.0, 0], [-2, 9], [100, 0]])  # The second feature is a flag.
    found = part.objective(obs, torch.full((3, 1), 0.2), torch.zeros(3))
    assert (found / found[0]).tolist() == pytest.approx([1, math.e, math.e**5], 1e-4)


@pytest.mark.parametrize("make", [dqn, td3])
def test_a_row_that_is_drawn_twice_at_half_the_weight_counts_once(make):
    action = torch.tensor([0, 1]) if make is dqn else torch.tensor([[0.1], [0.9]])

    def cloned(rows, weights):
        _, part = make()
        part._values = lambda obs: torch.tensor([[30.0, 40, 0]] * len(obs))
        obs, errors = torch.zeros(len(rows), 2), torch.tensor([1.0, 50])[rows]
        batch = Tensors(obs, action[rows], errors, obs, errors, torch.tensor(weights))
        return part.add_loss(batch, errors, torch.zeros(()))[1].item(), part.error.item()

    assert cloned([0, 1, 1], [1, 0.5, 0.5]) == pytest.approx(cloned([0, 1], [1.0, 1]))


@pytest.mark.parametrize("make", [dqn, td3])
def test_it_compiles_and_passes_the_audit(make):
    learner, part = make()
    part._is_scaled = True
    fuse(learner)
    batch = batch_of(np.arange(3) if make is dqn else np.zeros((3, 1), np.float32))
    for _ in range(2):
        learner.update(batch, 1e-3)
    assert learner.backend == "fused"
