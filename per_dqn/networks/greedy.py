"""A network's best action for each stored observation."""

import torch
from torch import Tensor, nn


class GreedyQ(nn.Module):
    """With `support`, the network gives logits over those returns for each action (C51)."""

    support: Tensor | None

    def __init__(self, network: nn.Module, support: Tensor | None = None) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("support", support)

    def forward(self, obs: Tensor) -> Tensor:
        return self.values(self.network(obs)).argmax(1)

    def values(self, outputs: Tensor) -> Tensor:
        """[batch, actions]"""
        if self.support is None:
            return outputs
        return outputs.unflatten(1, (-1, len(self.support))).softmax(2) @ self.support


class GreedyActor(nn.Module):
    """The first `size` outputs are the action before squashing. SAC's log std follows them."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__()
        self.network, self.size = network, size

    def forward(self, obs: Tensor) -> Tensor:
        return torch.tanh(self.network(obs)[:, : self.size])


Greedy = GreedyQ | GreedyActor
