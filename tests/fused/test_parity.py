"""The fused update against its specification."""

import itertools

import numpy as np
import pytest
import torch
from helpers import ROOT, finish, learner_for, random_batch, settings_for, start, task_for
from hypothesis import given, settings
from hypothesis import strategies as st

from per_dqn.agents import losses
from per_dqn.errors import NonFiniteError, SettingsError
from per_dqn.experiment import build
from per_dqn.experiment.backend import choose_backend
from per_dqn.fused.guard import fuse

SWITCHES = [
    ["agent.double=true", "agent.double=false"],
    ["network.dueling=true", "network.dueling=false"],
    ["agent.loss=mse", "agent.huber_delta=0.5"],
    [
        "agent.target_every=7 agent.max_grad_norm=0.3",
        "agent.target_every=1 agent.tau=0.1 agent.max_grad_norm=null",
    ],
]


def assert_same_learning(job, updates):
    # Adam's first steps amplify rounding wherever a gradient is about as small as its eps.
    job += " agent.adam_eps=1e-4 backend=torch"
    specification, fused = learner_for(job), learner_for(job)
    fuse(fused)
    rng = np.random.default_rng(0)
    for update in range(updates):
        batch, lr = random_batch(job, rng), 1e-3 * (1 - update / updates)
        found, expected = fused.update(batch, lr), specification.update(batch, lr)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
        assert fused.loss == pytest.approx(specification.loss, rel=1e-4, abs=1e-6)
        assert fused.mean_value == pytest.approx(specification.mean_value, abs=1e-4)
    torch.testing.assert_close(fused.state_dict(), specification.state_dict(), rtol=1e-3, atol=1e-5)
    assert fused.act(batch.obs) == specification.act(batch.obs)


@pytest.mark.parametrize("switches", list(itertools.product(*SWITCHES)), ids=" ".join)
def test_every_option(switches):
    assert_same_learning(
        " ".join(["env=Acrobot-v1 network.hidden=[32,20]", *switches]), updates=100
    )


@settings(max_examples=12)
@given(
    hidden=st.lists(st.integers(1, 70), max_size=3),
    batch_size=st.integers(1, 70),
    env=st.sampled_from(["CartPole-v1", "FrozenLake-v1", "Blackjack-v1"]),
    dueling=st.booleans(),
)
def test_any_depth_width_and_batch(hidden, batch_size, env, dueling):
    sizes = f"network.hidden={str(hidden).replace(' ', '')} agent.batch_size={batch_size}"
    assert_same_learning(f"env={env} {sizes} network.dueling={dueling}", updates=10)


def test_a_users_plain_stack_is_fused():
    assert_same_learning("network._target_=toys.PlainStack", updates=10)


def test_the_narrow_tiles_of_other_processors(tmp_path):
    test = f"{__file__}::test_any_depth_width_and_batch"
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": tmp_path}
    code, output = finish(
        start("-m", "pytest", "-q", "-p", "no:cacheprovider", "--rootdir", ROOT, test, **generic)
    )
    assert code == 0, output


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ("network._target_=toys.Normalised", "not a plain stack"),
        ("network._target_=toys.Clamped", "not a plain stack"),  # No test batch would show this.
        ("agent.noisy=true", "not a plain stack"),
        ("agent.categorical=true", "scalar values"),
        ("replay=relo", "reducible loss"),
        ("env=Pendulum-v1", "covers DQN"),
        ("env=MinAtar/Breakout-v0 network.conv=[]", "images"),
    ],
)
def test_auto_falls_back_and_an_explicit_backend_is_an_error(job, reason):
    auto = settings_for(job)
    learner = build.build_learner(auto, task_for(auto), torch.device("cpu"))
    why = choose_backend(auto, learner)
    assert learner.backend == "torch"
    assert reason in why
    with pytest.raises(SettingsError, match=f"backend=fused can't run this job: .*{reason}"):
        learner_for(f"{job} backend=fused")


def test_an_edited_loss_is_not_ignored(monkeypatch):
    assert learner_for("seed=0").backend == "fused"
    monkeypatch.setattr(losses, "weighted_mean", lambda sample_losses, _: sample_losses.mean())
    assert learner_for("seed=0").backend == "torch"


@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize("network", ["online", "target"])
def test_a_nan_in_a_hidden_layer_is_noticed(backend, network):
    learner = learner_for(f"backend={backend}")
    getattr(learner, network)[0].weight.data[3, 1] = torch.nan
    with pytest.raises(NonFiniteError, match="loss"):
        learner.update(random_batch("seed=0", np.random.default_rng(0)), 1e-3)
