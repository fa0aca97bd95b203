"""Each twin against its specification, over whole steps."""

import itertools

import numpy as np
import pytest
import torch
from helpers import learner_for, random_batch
from hypothesis import given, settings
from hypothesis import strategies as st

from per_dqn.errors import NonFiniteError
from per_dqn.fused.guard import fuse

SCALED = "normalize.observations=true normalize.values=true"
SWITCHES = [
    ["agent.double=true network.dueling=true", "agent.double=false network.dueling=false"],
    ["agent.loss=mse", f"agent.loss=huber agent.huber_delta=0.5 {SCALED}"],
    [
        "agent.target_every=7 agent.tau=1 agent.max_grad_norm=0.3",
        "agent.target_every=1 agent.tau=0.1 agent.max_grad_norm=null",
    ],
]
PAIRWISE = 1, 0, 0, 1, 0, 1, 1, 0  # These rows hold every pair of choices.
ACROBOT = "env=Acrobot-v1 agent.munchausen=false"
MINATAR = "env=MinAtar/Breakout-v0 network.hidden=[19] agent.batch_size=9"
BREAKOUT = f"{MINATAR} agent.munchausen=false network.dueling=false"


def assert_same_learning(job, updates, prepare=lambda learner: None):
    # Adam's first steps amplify rounding wherever a gradient is about as small as its eps.
    job += " agent.adam_eps=1e-4 backend=torch"
    learners = specification, fused = learner_for(job), learner_for(job)
    fuse(fused)
    for learner in learners:
        torch.manual_seed(0)
        for buffer in learner.scaling.buffers():  # In place, as the calibrator does it.
            buffer.uniform_(0.3, 1.5)
        with torch.no_grad():
            prepare(learner)

    def both(method, *arguments):
        seed, outcomes = int(rng.integers(2**31)), []
        for learner in learners:
            torch.manual_seed(seed)
            outcomes.append(np.array(getattr(learner, method)(*arguments)))
        np.testing.assert_allclose(outcomes[1], outcomes[0], rtol=2e-4, atol=1e-4)

    rng = np.random.default_rng(0)
    for update in range(updates):
        batch = random_batch(job, rng)
        both("update", batch, 1e-3 * (1 - update / updates))
        assert fused.loss == pytest.approx(specification.loss, rel=1e-4, abs=1e-6)
        assert fused.mean_value == pytest.approx(specification.mean_value, rel=1e-4, abs=1e-4)
    torch.testing.assert_close(fused.state_dict(), specification.state_dict(), rtol=1e-3, atol=1e-5)
    if fused.task.masked:
        both("act", batch.obs, batch.next_mask)
    both("explore" if hasattr(fused, "explore") else "act", batch.obs)
    with specification.without_noise(), fused.without_noise():
        both("act", batch.obs)


@pytest.mark.parametrize("switches", [*itertools.compress(itertools.product(*SWITCHES), PAIRWISE)])
def test_every_option_of_dqn(switches):
    assert_same_learning(" ".join([ACROBOT, "network.hidden=[32,20]", *switches]), updates=30)


@pytest.mark.parametrize(
    "job",
    [
        f"env=Acrobot-v1 agent=rainbow agent.target_every=3 {SCALED}",
        "env=Acrobot-v1 agent=rainbow agent.v_min=-1 agent.v_max=2 agent.atoms=2",
        "env=Acrobot-v1 agent.categorical=true agent.double=false network.dueling=false",
        f"{ACROBOT} agent.noisy=true",
        "env=Taxi action_mask=true agent.double=false",
        "env=Taxi action_mask=true agent=rainbow",
        f"env=Acrobot-v1 agent.munchausen=true agent.munchausen_tau=0.1 {SCALED}",
        "env=Taxi action_mask=true agent=rainbow agent.munchausen=true agent.v_min=0 agent.v_max=3",
        "network._target_=toys.PlainStack",
        "env=Taxi action_mask=true demos=unread imitation.weight=0.7 network.dueling=true",
        "env=Taxi network.hidden=[530] agent.batch_size=5",  # Taken in bands.
        "env=Pendulum-v1 agent=sac network.hidden=[250,231] agent.batch_size=70",  # Sparse.
        f"env=Pendulum-v1 agent=sac agent.target_every=2 agent.target_entropy=3 {SCALED}",
        "env=BipedalWalker-v3 agent=sac agent.critics=3 agent.loss=huber agent.max_grad_norm=0.2",
        f"env=BipedalWalker-v3 agent=td3 agent.target_every=2 agent.target_noise=0.6 {SCALED}",
        "env=Pendulum-v1 agent=td3 agent.policy_delay=3 agent.exploration_noise=2",
        "env=Pendulum-v1 agent=ddpg",
    ],
)
def test_every_agent(job):
    assert_same_learning(f"network.hidden=[21,13] agent.batch_size=37 {job}", updates=12)


def test_sac_with_deviations_beyond_their_bounds():
    def widen(learner):
        learner.policy.network[-1].bias[4:] = torch.tensor([-20.0, 2.0, -30.0, 5.0])

    job = "env=BipedalWalker-v3 agent=sac network.hidden=[16] agent.batch_size=20"
    assert_same_learning(job, updates=3, prepare=widen)


@pytest.mark.parametrize(
    "job",
    [
        MINATAR,
        BREAKOUT,
        f"{MINATAR} agent=rainbow network.hidden=[128]",
        f"{BREAKOUT} env=MinAtar/Freeway-v1 network.conv=[[32,2,1],[3,3,2]]",
        f"{BREAKOUT} network.conv=[]",
        f"{BREAKOUT} network.conv=[[5,3,2],[11,2,1]] network.dueling=true network.hidden=[7,6]",
        f"{BREAKOUT} network.conv=[[9,2,3]]",  # Some pixels are never seen.
        "env=ALE/Pong-v5 network.conv=[[3,8,4],[4,4,3]] network.hidden=[8] agent.batch_size=3",
    ],
)
def test_images(job):
    assert_same_learning(job, updates=4)


@settings(max_examples=5)
@given(
    hidden=st.lists(st.integers(1, 70), max_size=3),
    batch_size=st.integers(1, 130),
    job=st.sampled_from(
        [
            "env=CartPole-v1 network.dueling=true",
            "env=FrozenLake-v1",
            "env=Blackjack-v1 agent=rainbow",
            "env=Pendulum-v1 agent=sac",
            "env=Pendulum-v1 agent=td3",
        ]
    ),
)
def test_any_depth_width_and_batch(hidden, batch_size, job):
    sizes = f"network.hidden={str(hidden).replace(' ', '')} agent.batch_size={batch_size}"
    assert_same_learning(f"{job} {sizes}", updates=4)


@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize(
    ("job", "network"),
    [
        *itertools.product(["agent=dqn", "agent=rainbow"], ["policy", "target_q"]),
        *itertools.product(["env=Pendulum-v1 agent=sac"], ["policy", "critics", "target_critics"]),
        ("env=Pendulum-v1 agent=ddpg", "policy"),
    ],
)
def test_a_nan_in_a_hidden_layer_is_noticed(backend, job, network):
    learner = learner_for(f"{job} backend={backend}")
    matrices = [weights for weights in learner.networks[network].parameters() if weights.ndim == 2]
    matrices[0].data[3, 1] = torch.nan
    with pytest.raises(NonFiniteError, match="loss"):
        learner.update(random_batch(job, np.random.default_rng(0)), 1e-3)


def test_a_batch_that_does_not_fit_is_refused():
    learner = learner_for("backend=fused")
    batch = random_batch("seed=0", np.random.default_rng(0))
    with pytest.raises(ValueError, match="expected reward of shape"):
        learner.update(batch._replace(reward=batch.reward[:1]), 1e-3)
    with pytest.raises(ValueError, match="action"):
        learner.update(batch._replace(action=batch.action + 1), 1e-3)
