"""The learning rules in plain PyTorch. They are the specification, and run on any device."""

from per_dqn.agents.actor_critic import SAC, TD3
from per_dqn.agents.dqn import DQN
from per_dqn.agents.heads import Head
from per_dqn.agents.learner import Learner
from per_dqn.agents.target_rules import TargetRule

__all__ = ["DQN", "SAC", "TD3", "Head", "Learner", "TargetRule"]
