"""`load_policy`: from a run's folder to its policy."""

import os

import torch

from per_dqn.agents import architecture
from per_dqn.agents.learner import agent_class
from per_dqn.agents.network_set import load_weights
from per_dqn.config import validate
from per_dqn.envs.spaces import Row
from per_dqn.envs.task import Task
from per_dqn.inference.policy import Policy
from per_dqn.inference.recurrent import RecurrentPolicy
from per_dqn.inference.table import TablePolicy
from per_dqn.networks.layers import set_noise
from per_dqn.process_state.modes import own_torch
from per_dqn.run.folder import RunFolder
from per_dqn.run.trust import POLICY, trusted


def load_policy(
    run_dir: str | os.PathLike[str], which: str = "best", *, trust: bool = False
) -> Policy:
    """The run's `"best"` or `"last"` policy, on the CPU. It needs no environment.

    `trust` lets someone else's run import the classes that it names.
    """
    with trusted(run_dir, trust, POLICY), own_torch(), torch.random.fork_rng(devices=[]):
        stored = RunFolder(run_dir).read_policy(which)
        settings, task = validate(stored["settings"]), Task.rebuild(stored["task"])
        greedy = agent_class(settings).build_policy(settings, task)
        scaling = architecture.scaling(settings, task)
        load_weights(greedy, stored["weights"])
        load_weights(scaling, stored["scaling"])
        set_noise(greedy, False)
        kind = RecurrentPolicy if settings.memory else Policy
        kind = TablePolicy if isinstance(task.observations.space, Row) else kind
        policy = kind(greedy, scaling, task, settings.preprocess.frame_stack > 1).eval()
        policy.step = stored["step"]
        return policy
