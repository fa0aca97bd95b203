"""The networks: plain `nn.Module`s."""

from per_dqn.networks.network import Network

__all__ = ["Network"]
