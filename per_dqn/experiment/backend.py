"""Which backend runs a learner's updates."""

from per_dqn.agents.learner import Learner
from per_dqn.config import Settings
from per_dqn.envs.observations import VectorObservations
from per_dqn.envs.task import Task
from per_dqn.errors import SettingsError
from per_dqn.fused.guard import NotFusable, fuse


def choose_backend(settings: Settings, learner: Learner, threads: int = 1) -> str:
    """Give the learner its fused twin if it may have one, and say why it has its backend."""
    reason = "as asked"
    if settings.backend != "torch":
        try:
            if settings.train.compile:
                raise NotFusable("train.compile is on")
            if settings.train.precision != "float32":
                raise NotFusable("the fused update computes in float32")
            fuse(learner, threads, only_if_faster=settings.backend == "auto")
        except NotFusable as obstacle:
            if settings.backend == "fused":
                raise SettingsError(
                    f"backend=fused can't run this job: {obstacle}; use backend=torch"
                ) from None
            reason = str(obstacle)
        else:
            reason = "the faster one here" if settings.backend == "auto" else reason
            return f"{reason}; trial updates match autograd"
    if settings.train.compile:
        learner.compile()
    return reason


def was_fused_in_format_1(settings: Settings, task: Task) -> bool:
    """Backends round differently, so such a run keeps to the one that `auto` gave it."""
    agent = settings.agent
    plain = agent.kind == "dqn" and not (agent.categorical or agent.noisy)
    vector = isinstance(task.observations, VectorObservations)
    return plain and vector and agent.priority == "error"
