"""A network's best action for each scaled observation."""

import math

import torch
from torch import Tensor, nn


def best_legal(values: Tensor, mask: Tensor | None) -> Tensor:
    """Each row's best action. Where none is legal, as in a terminal state, it is the first."""
    return (values if mask is None else values.masked_fill(~mask, -math.inf)).argmax(1)


class GreedyQ(nn.Module):
    """`head` turns the network's outputs into values, as [batch, actions]."""

    def __init__(self, network: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.network, self.head = network, head
        # Kept beside the weights, so that a stored policy says what its logits stand for.
        self.register_buffer("support", getattr(head, "support", None))

    def forward(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        return best_legal(self.values(obs), mask)

    def values(self, obs: Tensor) -> Tensor:
        return self.head(self.network(obs))


class GreedyActor(nn.Module):
    """The first `size` outputs are the action before squashing. SAC's log std follows them."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__()
        self.network, self.size = network, size

    def forward(self, obs: Tensor) -> Tensor:
        return torch.tanh(self.network(obs)[:, : self.size])


Greedy = GreedyQ | GreedyActor
