"""Worked by hand. At tau = 0.5, values that lie 0.5 ln 3 apart make a policy of 3/4 and 1/4."""

from math import log

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import final_state, learner_for, settings_for, train

import per_dqn
from per_dqn.envs.registry import find_spec
from per_dqn.errors import SettingsError
from per_dqn.replay import Batch
from per_dqn.run.archive import read_archive
from per_dqn.run.folder import RunFolder

RULE = (
    "agent.munchausen=true agent.munchausen_tau=0.5 agent.munchausen_alpha=0.8 "
    "network.hidden=[] network.dueling=false agent.batch_size=2"
)
GAP = 0.5 * log(3)
SOFT = 2 + 0.5 * log(4 / 3)  # tau * logsumexp([2, 2 - GAP] / tau)
backends = pytest.mark.parametrize("backend", ["torch", "fused"])


def errors(learner, target_outputs, action, reward, discount, **extras):
    """Against an online network whose outputs are all 0."""
    with torch.no_grad():
        for weights in learner.networks.parameters():
            weights.zero_()
        [*learner.target.parameters()][-1].copy_(torch.tensor(target_outputs))
    obs = np.zeros((2, *learner.task.observations.shape), learner.task.observations.dtype)
    reward, discount, weights = np.float32([reward, discount, [1, 1]])
    batch = Batch(obs, np.array(action), reward, obs, discount, weights, np.arange(2))
    return learner.update(batch.with_extras(extras), 0.0).tolist()


@backends
def test_the_bonus_and_the_soft_value(backend):
    learner = learner_for(f"{RULE} backend={backend}")
    found = errors(learner, [2, 2 - GAP], action=[0, 1], reward=[1, 5], discount=[0.9, 0])
    # A terminal step gets the bonus too.
    assert found == pytest.approx([1 + 0.4 * log(3 / 4) + 0.9 * SOFT, 5 + 0.4 * log(1 / 4)])
    found = errors(learner, [1000, 0], action=[0, 1], reward=[1, 5], discount=[0.5, 0])
    assert found == pytest.approx([1 + 500, 5 - 0.8])  # The log policy is cut off at -1.


@backends
def test_each_softmax_covers_its_own_legal_actions(backend):
    learner = learner_for(f"env=Taxi action_mask=true {RULE} backend={backend}")
    mask = np.array([[1, 0, 1, 0, 0, 0], [0, 1, 0, 0, 0, 0]], bool)
    next_mask = np.array([[1, 1, 0, 0, 0, 0], [0] * 6], bool)
    outputs = [2, 2 - GAP, 2, 50, 50, 50]
    found = errors(learner, outputs, [0, 1], [1, 5], [0.9, 0], mask=mask, next_mask=next_mask)
    assert found == pytest.approx([1 + 0.4 * log(1 / 2) + 0.9 * SOFT, 5])


@backends
def test_the_bonus_is_in_the_networks_units(backend):
    learner = learner_for(f"{RULE} normalize.values=true backend={backend}")
    scaled = learner.scaling
    scaled.value[:2] = torch.tensor([0.0, 0.01])
    found = errors(learner, [2, 2 - GAP], [0, 1], [100, 500], [0.9, 0], span=np.float32([1, 1]))
    assert found == pytest.approx([1 + 0.4 * log(3 / 4) + 0.9 * SOFT, 5 + 0.4 * log(1 / 4)])


@backends
def test_the_categorical_target_mixes_the_next_distributions(backend):
    tau = 1 / log(3)
    atoms = "agent.categorical=true agent.atoms=3 agent.v_min=0 agent.v_max=1"  # -1, 0 and 1.
    learner = learner_for(f"{RULE} {atoms} agent.munchausen_tau={tau} backend={backend}")
    entropy = -(0.75 * log(0.75) + 0.25 * log(0.25))
    reward = [-0.8 * tau * log(0.75) - tau * entropy, 0.3]  # The first undoes both additions.
    found = errors(learner, [0, 0, 99, 0, 99, 0], [0, 1], reward, [1, 0])  # Sure of 1, and of 0.
    # The KL from uniform of (0, 1/4, 3/4), and of 0.3 - 0.8, which is (1/2, 1/2, 0).
    assert found == pytest.approx([log(3) - entropy, log(3 / 2)], rel=1e-5)


def test_a_run_stores_the_mask_of_the_first_state_and_resumes_bit_for_bit():
    job = "env=Taxi action_mask=true agent.munchausen=true agent.n_step=3"
    whole = train(job, run_dir="whole")
    train(f"{job} steps=177 train.horizon=300", run_dir="parts")
    assert final_state(per_dqn.train(resume="parts", steps=300, quiet=True)) == final_state(whole)
    with read_archive(RunFolder("whole").checkpoints()[-1]) as stored:
        blocks = stored["trainer"]["replay"]["storage"]["blocks"]
        states, masks = blocks["obs"][0].argmax(1), blocks["mask"][0].tolist()
    taxi = gym.make(find_spec("Taxi")).unwrapped
    assert masks == [taxi.action_mask(state).tolist() for state in states]


def test_two_target_rules_are_refused():
    with pytest.raises(SettingsError, match="choose one"):
        settings_for("agent.munchausen=true agent.target_rule=per_dqn.agents.TargetRule")
