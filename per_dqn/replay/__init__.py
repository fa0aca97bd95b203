"""Prioritized experience replay on NumPy arrays. Nothing here imports torch."""

from per_dqn.replay.batch import Batch
from per_dqn.replay.buffer import PrioritizedReplayBuffer
from per_dqn.replay.fields import Field
from per_dqn.replay.frame_storage import FrameStorage
from per_dqn.replay.loss_adjusted import LossAdjusted
from per_dqn.replay.mixed import Mixed
from per_dqn.replay.rank import Rank
from per_dqn.replay.reaper import ReaPER
from per_dqn.replay.recency import Recency
from per_dqn.replay.schemes import Proportional, Scheme
from per_dqn.replay.smoothed import Smoothed
from per_dqn.replay.stages import Stage
from per_dqn.replay.uniform import Uniform

__all__ = [
    "Batch",
    "Field",
    "FrameStorage",
    "LossAdjusted",
    "Mixed",
    "PrioritizedReplayBuffer",
    "Proportional",
    "Rank",
    "ReaPER",
    "Recency",
    "Scheme",
    "Smoothed",
    "Stage",
    "Uniform",
]
