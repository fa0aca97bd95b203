"""Whole agents, ours and users', compiled and on torch from the same state."""

import numpy as np
import pytest
import torch
from against_torch import check
from helpers import final_state, learner_for, random_batch, train
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import per_dqn
from per_dqn.agents import DQN, TargetRule
from per_dqn.errors import NonFiniteError, SettingsError

SMALL = "network.hidden=[20,12] agent.batch_size=13 agent.target_every=2 agent.adam_eps=1e-3"
IMAGES = "env=toys:Spaces-v0 +env_kwargs.obs=channels_last"
JOBS = [
    "network.layer_norm=true network.activation=silu agent.tau=0.3",
    "agent=rainbow agent.munchausen=true agent.atoms=11 replay=relo",
    "env=Taxi action_mask=true agent.munchausen=true demos=any",
    f"{IMAGES} agent=rainbow agent.atoms=5",
    "env=Pendulum-v1 agent=sac replay=relo",
    "env=Pendulum-v1 agent=td3 agent.max_grad_norm=0.1",
]


@pytest.mark.parametrize("job", JOBS)
def test_both_backends_make_the_same_updates_and_actions(job):
    job, outcomes = f"{SMALL} {job}", []
    for backend in "torch", "fused":
        learner, rng = learner_for(f"{job} backend={backend}"), np.random.default_rng(0)
        batch, errors = random_batch(job, rng), []
        for _ in range(4):
            errors.append(learner.update(batch, 0.01))
            batch.obs[:] = random_batch(job, rng).obs  # The buffer refills its batch in place.
        masks = list(batch.next_mask[:3]) if learner.task.masked else None
        actions = np.array(learner.act(list(batch.obs[:3]), masks))
        outcomes.append([errors, actions, learner.state_dict(), torch.rand(3)])
        assert learner.backend == backend
    torch.testing.assert_close(*outcomes, rtol=2e-3, atol=2e-5)


class Residual(nn.Module):
    def __init__(self, input_shape, outputs, width=12):
        super().__init__()
        self.first, self.last = nn.Linear(input_shape[0], width), nn.Linear(width, outputs)
        self.block = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1)
        )

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.block(x))


class ExpectedSarsa(TargetRule):
    def targets(self, batch, head, online, target):
        outputs = target(batch.next_obs)
        return head.mean_targets(batch.reward, batch.discount, outputs, head(outputs).softmax(1))


class Conservative(DQN):
    def assess(self, batch):
        errors, loss, values = super().assess(batch)
        return errors, loss + 0.1 * (self.online(batch.obs).logsumexp(1) - values).mean(), values


def test_a_users_layer_target_rule_and_loss_run_fused_and_resume_bit_for_bit():
    own = {"network": Residual, "agent": {"_target_": Conservative, "target_rule": ExpectedSarsa}}
    whole, broken = (
        train(f"steps={steps} train.horizon=300 backend=auto", **own) for steps in (300, 150)
    )
    resumed = per_dqn.train(resume=broken.run_dir, steps=300, quiet=True, **own)
    assert whole.summary["backend"] == resumed.summary["backend"] == "fused"
    policies = (per_dqn.load_policy(run, "last").state_dict() for run in (whole, resumed))
    torch.testing.assert_close(*policies, rtol=0, atol=0)


def test_a_diverged_categorical_agent_says_so():
    for backend in "torch", "fused":
        job = f"{SMALL} {JOBS[1]} backend={backend}"
        learner, batch = learner_for(job), random_batch(job, np.random.default_rng(0))
        next(learner.target.parameters()).fill_(np.nan)
        with pytest.raises(NonFiniteError):
            learner.update(batch, 0.01)


STEPS = {
    "linear": lambda x, skip, layer: layer(x),
    "relu": lambda x, skip, layer: layer(x).relu_(),
    "tanh": lambda x, skip, layer: x.tanh(),
    "norm": lambda x, skip, layer: nn.functional.layer_norm(layer(x) + skip, x.shape[1:], eps=0.1),
    "residual": lambda x, skip, layer: x + skip,
    "gate": lambda x, skip, layer: x * layer(skip).sigmoid(),
    "join": lambda x, skip, layer: torch.cat([x[:, 1:], skip[:, :1]], 1),
    "softmax": lambda x, skip, layer: x.softmax(1) + x.log_softmax(0),
    "centre": lambda x, skip, layer: x - x.mean(0),
    "turn": lambda x, skip, layer: x.T.reshape(x.shape),
    "gather": lambda x, skip, layer: x * x.gather(1, skip.argmax(1, keepdim=True)),
    "noise": lambda x, skip, layer: x + torch.randn_like(skip),
}
LOSSES = [
    lambda y: y,
    lambda y: (y.abs() + 0.1).log().mean(1),
    lambda y: nn.functional.huber_loss(y, y.flip(0).detach()),
    lambda y: y.logsumexp(1) - y.max(1).values,
]


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=5),
    st.sampled_from(LOSSES),
    st.sampled_from([50, 1, 3, 17, 33, 70]),
    st.sampled_from([9, 1, 2, 16, 21, 40]),
)
def test_random_networks_and_losses_match_autograd(steps, loss, rows, width):
    torch.manual_seed(0)
    layer = nn.Linear(width, width)

    def function(x):
        skip = x
        for step in steps:
            x = STEPS[step](x, skip, layer)
        return loss(x)

    check(function, (rows, width), parameters=list(layer.parameters()))


class Counting(nn.Linear):
    def __init__(self, input_shape, outputs, activation=torch.tanh, layer_norm="its own"):
        super().__init__(input_shape[0], outputs)
        self.activation, self.chosen = activation, layer_norm
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.calls += 1
        return super().forward(self.activation(x))


class Ramping(DQN):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.made = torch.zeros(())

    def step(self, batch, lr):
        self.made += 1
        return super().step(batch, lr * (self.made / 100).clamp(max=1))


def test_counters_in_tensors_are_compiled_and_survive_a_resume():
    own, job = {"network": Counting, "agent": Ramping}, "train.horizon=100 backend=auto"
    whole, broken = (train(f"steps={steps} {job}", **own) for steps in (100, 70))
    resumed = per_dqn.train(resume=broken.run_dir, steps=100, quiet=True, **own)
    assert resumed.summary["backend"] == "fused"
    first, second = (final_state(run.run_dir)["learner"] for run in (whole, resumed))
    assert first == second
    assert np.frombuffer(first["tensors"]["made"][2], "f") == 10


@pytest.mark.parametrize(
    ("job", "chosen"), [("", "its own"), ("network.layer_norm=typed", "typed")]
)
def test_a_users_network_keeps_its_own_meaning_of_our_keys(job, chosen):
    run = train(f"steps=1 {job}", network=Counting, config_name="paper")
    assert per_dqn.load_policy(run).greedy.network.chosen == chosen
    with pytest.raises(SettingsError, match="activation must be one of"):
        train("network.activation=gelu")
