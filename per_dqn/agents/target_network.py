"""A target network's update."""

import torch
from torch import Tensor, nn


class TargetUpdate:
    """Moves a target's parameters by tau. Buffers, such as batch statistics, are copied."""

    def __init__(self, target: nn.Module, online: nn.Module, tau: float, every: int) -> None:
        self._target, self._online, self._tau, self.every = target, online, tau, every

    @torch.no_grad()
    def follow(self) -> None:
        target, online = self._target, self._online
        weights: list[list[Tensor]] = [list(target.parameters()), list(online.parameters())]
        if self._tau == 1.0:
            torch._foreach_copy_(weights[0], weights[1])
        else:
            torch._foreach_lerp_(weights[0], weights[1], self._tau)
        for old, new in zip(target.buffers(), online.buffers(), strict=True):
            old.copy_(new)
