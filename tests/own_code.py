"""A user's network or agent on made-up batches, without Hydra or an environment."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from per_dqn.agents import DQN
from per_dqn.config import Settings
from per_dqn.envs.task import Task
from per_dqn.fused import NotFusable, fuse
from per_dqn.replay import Batch

ROWS = 6


def network_with(middle):
    """Its hidden layer passes through `middle(self, features, obs)`."""

    class Net(nn.Module):
        def __init__(self, input_shape, outputs):
            super().__init__()
            self.first, self.last = nn.Linear(input_shape[0], 5), nn.Linear(5, outputs)
            self.register_buffer("k", torch.ones(()))

        def forward(self, obs):
            return self.last(middle(self, self.first(obs), obs))

    return Net


PLAIN = network_with(lambda self, x, obs: x.tanh())


def learner_with(backend, network=PLAIN, agent=DQN, warn=print):
    """With `auto`, `refusal` says why it is on torch from the start."""
    settings = Settings(
        agent={"kind": "dqn", "batch_size": ROWS, "target_every": 3, "adam_eps": 1e-3},
        network={"_target_": network},
        normalize={"observations": False, "values": False},
    )
    torch.manual_seed(0)
    learner = agent(settings, Task(gym.spaces.Box(0, 50, (3,)), gym.spaces.Discrete(2)))
    try:
        if backend != "torch":
            fuse(learner, warn=warn)
    except NotFusable as refusal:
        if backend == "fused":
            raise
        learner.refusal = str(refusal)
    return learner


def batch_of(seed, readings=(0.5, 1, 2, 3)):
    rng = np.random.default_rng(seed)
    obs, next_obs = rng.choice(np.float32(readings), (2, ROWS, 3))
    reward, discount, weights = rng.uniform(0.1, 1, (3, ROWS)).astype("f")
    return Batch(
        obs, rng.integers(2, size=ROWS), reward, next_obs, discount, weights, np.arange(ROWS)
    )


def on_both(change=None, backend="fused", readings=(0.5, 1, 2, 3), ends_on=None, **parts):
    """Six updates must come to the same as on torch. `change(learner)` follows the second."""
    learners, outcomes = [], []
    for name in "torch", backend:
        learners.append(learner := learner_with(name, **parts))
        errors = []
        for number in range(6):
            if change and number == 2:
                change(learner)
            errors.append(learner.update(batch := batch_of(number, readings), 0.01))
        outcomes.append([errors, learner.networks.state_dict(), learner.act(list(batch.obs))])
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-5)
    assert learner.backend == (ends_on or {"auto": "torch"}.get(backend, backend))
    assert "differs" not in (learner.fallback or ""), "it took the audit to see this"
    return learners
