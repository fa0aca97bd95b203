import copy
import math

import numpy as np
import pytest
import torch
from helpers import learner_for, plain, random_batch, settings_for
from torch import nn

from per_dqn.agents.adam import Adam
from per_dqn.agents.exploration import EpsilonGreedy
from per_dqn.replay import Batch

DQN = "network.hidden=[] network.dueling=false agent.batch_size=2"
PENDULUM = "env=Pendulum-v1 network.hidden=[] agent.batch_size=2"


def constant(network, outputs):
    """Make a network without hidden layers give these outputs for any input."""
    layer = [module for module in network.modules() if isinstance(module, nn.Linear)][-1]
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor(outputs))


def batch(reward, discount, weights=(1, 1), continuous=False):
    obs = np.zeros((2, 3 if continuous else 4), np.float32)
    action = np.zeros((2, 1), np.float32) if continuous else np.zeros(2, np.int64)
    reward, discount, weights = np.float32([reward, discount, weights])
    return Batch(obs, action, reward, obs, discount, weights, np.arange(2))


@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize(
    ("options", "errors", "loss"),
    [
        # Q is 1. The online network prefers action 1, which the target values at 4; its best is 10.
        ("agent.double=true agent.huber_delta=1", [3, 3], (2.5 + 0.1 * 2.5) / 2),
        ("agent.double=false agent.huber_delta=1", [6, 3], (5.5 + 0.1 * 2.5) / 2),
        ("agent.loss=mse", [3, 3], (9 + 0.1 * 9) / 2),
        ("replay=lap replay.kappa=2", [3, 3], (4 + 0.1 * 4) / 2),
    ],
)
def test_dqn_errors_are_absolute_and_unweighted(backend, options, errors, loss):
    learner = learner_for(f"{DQN} backend={backend} {options}")
    constant(learner.online, [1.0, 2.0])
    constant(learner.target, [10.0, 4.0])
    assert learner.update(batch([2, -2], [0.5, 0], [1, 0.1]), 0.0).tolist() == errors
    assert learner.latest_report[0] == pytest.approx(loss)


def test_relo_subtracts_the_target_networks_loss():
    learner = learner_for(f"{DQN} replay=relo agent.loss=mse")
    constant(learner.online, [1.0, 0.0])
    constant(learner.target, [3.0, 0.0])
    assert learner.update(batch([4, 0], [0, 0]), 0.0).tolist() == [9 - 1, 0]


def test_the_categorical_priority_is_the_kl_divergence():
    atoms = "agent.categorical=true agent.atoms=3 agent.v_min=0 agent.v_max=2"
    learner = learner_for(f"{DQN} {atoms}")
    constant(learner.online, [0.0, 0, 0, 0, 0, 5])  # It prefers action 1.
    constant(learner.target, [0.0, 0, 99, 99, 0, 0])  # There the target is sure of 0.
    errors = learner.update(batch([1, 0.5], [1, 0], [1, 0.5]), 0.0)
    expected = [math.log(3), math.log(1.5)]  # One atom, and half on each of two, against uniform.
    assert errors.tolist() == pytest.approx(expected)
    assert learner.latest_report[0] == pytest.approx((expected[0] + 0.5 * expected[1]) / 2)


@pytest.mark.parametrize(
    ("agent", "errors", "loss"),
    [
        # Critics say 1 and 2, and their targets 8 and 4. DDPG has the first of each only.
        ("ddpg", [5, 3], (25 + 0.5 * 9) / 2),
        ("td3", [3, 4], (9 + 4 + 0.5 * (9 + 16)) / 2),
        ("sac agent.temperature=1e-12", [3, 4], (9 + 4 + 0.5 * (9 + 16)) / 2),
    ],
)
def test_critic_losses_and_priorities(agent, errors, loss):
    learner = learner_for(f"{PENDULUM} agent={agent}")
    for critics, values in (learner.critics, [1.0, 2.0]), (learner.target_critics, [8.0, 4.0]):
        for critic, value in zip(critics, values, strict=False):
            constant(critic, [value])
    found = learner.update(batch([2, -2], [0.5, 0], [1, 0.5], continuous=True), 0.0)
    assert found.tolist() == pytest.approx(errors)
    assert learner.latest_report[0] == pytest.approx(loss)


def test_sac_adds_entropy_to_the_target_and_tunes_its_temperature():
    learner = learner_for(f"{PENDULUM} agent=sac agent.temperature=2")
    for critic in [*learner.critics, *learner.target_critics]:
        constant(critic, [0.0])
    constant(learner.policy, [0.0, -10.0])  # So narrow that tanh is linear there.
    torch.manual_seed(0)
    log_density = -0.5 * torch.randn(2) ** 2 + 10 - 0.5 * math.log(2 * math.pi)
    torch.manual_seed(0)
    errors = learner.update(batch([0, 0], [1, 1], continuous=True), 0.01)
    assert errors.tolist() == pytest.approx((2 * log_density).abs().tolist(), rel=1e-4)
    assert learner.log_temperature.item() == pytest.approx(
        math.log(2) + 0.01
    )  # Too little entropy.


def test_td3_climbs_its_first_critic_at_every_second_update():
    learner = learner_for(f"{PENDULUM} agent=td3")
    constant(learner.policy, [0.0])
    for critic, slope in zip(learner.critics, [1.0, -1.0], strict=True):
        critic.head[0].weight.data[0, -1] = slope
    actions = []
    for _ in range(2):
        learner.update(batch([0, 0], [0, 0], continuous=True), 0.1)
        actions.append(learner.act([np.zeros(3, np.float32)])[0].item())
    assert actions == pytest.approx([0, math.tanh(0.1)])


def test_a_hard_sync_copies_buffers_too():
    overrides = "network._target_=toys.Normalised agent.target_every=3"
    learner, rng = learner_for(overrides), np.random.default_rng(0)
    same = []
    for _ in range(3):
        learner.update(random_batch(overrides, rng), 0.01)
        same.append(plain(learner.target.state_dict()) == plain(learner.online.state_dict()))
    assert same == [False, False, True]
    assert learner.target[1].num_batches_tracked > 0


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_a_soft_update_moves_by_tau(backend):
    learner = learner_for(f"{DQN} backend={backend} agent.tau=0.25 agent.target_every=1")
    constant(learner.online, [4.0, 8.0])
    constant(learner.target, [0.0, 4.0])
    learner.update(batch([0, 0], [0, 0]), 0.0)
    assert learner.target[0].bias.tolist() == [1, 5]


@pytest.mark.parametrize("max_norm", [None, 0.05])
def test_adam_matches_torch_optim(max_norm):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(16, 2))
    theirs = copy.deepcopy(ours)
    ours.to(memory_format=torch.channels_last)
    adam, reference = (
        Adam(ours.parameters(), 1e-4, max_norm),
        torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-4),
    )
    for x in torch.randn(20, 5, 3, 3, 3):
        adam.minimize(ours(x).square().mean(), 0.01)
        reference.zero_grad()
        theirs(x).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or math.inf)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_noise_is_on_for_collecting_and_off_for_evaluation():
    learner, obs = learner_for("agent=rainbow"), [np.zeros(4, np.float32)]
    with learner.without_noise():
        assert len({learner.act(obs)[0] for _ in range(40)}) == 1
    assert len({learner.act(obs)[0] for _ in range(40)}) == 2


def test_bfloat16_stays_close_to_float32():
    overrides = "env=toys:Spaces-v0 +env_kwargs.obs=channels_last"
    sample = random_batch(overrides, np.random.default_rng(0))
    full, half = (
        learner_for(f"{overrides} train.precision={precision}").update(sample, 1e-3)
        for precision in ("float32", "bfloat16")
    )
    assert not np.array_equal(half, full)
    np.testing.assert_allclose(half, full, atol=0.02)


def explore(epsilon, hold_zipf, actions):
    explorer = EpsilonGreedy(
        lambda obs, masks: [-1], actions, lambda step: epsilon, hold_zipf, 1, seed=0
    )
    return np.array([explorer.act([None], step)[0] for step in range(40_000)])


def test_epsilon_is_the_share_of_uniform_actions():
    shares = np.bincount(explore(0.3, None, 3) + 1) / 40_000
    assert shares == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.01)


def test_held_actions_last_a_zipf_number_of_steps():
    lengths = np.diff(np.flatnonzero(np.diff(explore(1.0, 2.0, 10**9))))
    shares = [(lengths == n).mean() for n in (1, 2, 3)]
    assert shares == pytest.approx([6 / math.pi**2 / n**2 for n in (1, 2, 3)], abs=0.02)


def test_a_module_with_modes_trains_during_updates_only_wherever_it_is_defined(monkeypatch):
    modes = []

    class Dropping(torch.nn.Linear):
        __module__ = "per_dqn.networks"

        def __init__(self, shape, outputs):
            super().__init__(shape[0], outputs)

        def forward(self, x):
            modes.append((torch.is_grad_enabled(), self.training))
            return super().forward(x)

    monkeypatch.setattr("per_dqn.networks.Dropping", Dropping, raising=False)
    job = "network._target_=per_dqn.networks.Dropping backend=torch"
    learner = learner_for(job)
    learner.update(random_batch(job, np.random.default_rng(0)), 0.1)
    learner.act([np.zeros(4, np.float32)])
    assert (True, True) in modes
    assert modes[-1] == (False, False)


def test_epsilon_falls_over_its_share_of_the_run():
    job = "backend=torch steps=1000 agent.epsilon_start=0.9 agent.epsilon_end=0.1"
    job += " agent.epsilon_fraction=0.4"
    explorer = learner_for(job).build_explorer(settings_for(job), seed=0)
    found = [explorer.metrics(step)["train/epsilon"] for step in (0, 100, 400, 900)]
    assert found == pytest.approx([0.9, 0.7, 0.1, 0.1])


def test_an_actor_takes_over_from_uniform_actions_when_learning_starts():
    job = f"{PENDULUM} backend=torch agent=td3 agent.exploration_noise=0 train.learning_starts=50"
    learner, seen = learner_for(job), [np.zeros(3, np.float32)] * 2000
    explorer = learner.build_explorer(settings_for(job), seed=0)
    quartiles = np.quantile(explorer.act(seen, 50), [0, 0.25, 0.5, 0.75, 1])
    assert quartiles == pytest.approx([-1, -0.5, 0, 0.5, 1], abs=0.07)
    assert np.array_equal(explorer.act(seen, 51), learner.act(seen))


@pytest.mark.parametrize(
    ("epsilon", "step", "holds"), [(0.9, 300, True), (0.9, 301, False), (1, 301, True)]
)
def test_holds_end_at_their_share_of_the_run_unless_all_actions_are_random(epsilon, step, holds):
    job = "env=Taxi steps=1000 agent.hold_fraction=0.3 backend=torch"
    learner = learner_for(job)
    explorer = learner.build_explorer(settings_for(job), 0, lambda _: epsilon)
    obs, held = [np.zeros(500, learner.task.observations.dtype)], []
    for _ in range(50):
        explorer.act(obs, step)
        held.append(explorer.state_dict()["steps_left"][0])
    assert any(held) == holds
