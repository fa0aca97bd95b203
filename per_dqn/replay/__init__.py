"""Prioritized experience replay on NumPy arrays. Nothing here imports torch."""

from per_dqn.replay.buffer import Batch, PrioritizedReplayBuffer
from per_dqn.replay.schemes import LossAdjusted, Mixed, Proportional, Rank, Scheme, Uniform
from per_dqn.replay.storage import FrameStorage

__all__ = [
    "Batch",
    "FrameStorage",
    "LossAdjusted",
    "Mixed",
    "PrioritizedReplayBuffer",
    "Proportional",
    "Rank",
    "Scheme",
    "Uniform",
]
