"""A target network's update."""

import torch
from torch import Tensor, nn


class TargetUpdate:
    """Moves a target's parameters by tau. Buffers, such as batch statistics, are copied."""

    def __init__(self, target: nn.Module, online: nn.Module, tau: float, every: int) -> None:
        # Walking the modules anew would cost more than a small network's soft update.
        self._target: list[Tensor] = list(target.parameters())
        self._online: list[Tensor] = list(online.parameters())
        self._with_buffers = [(target, online)] if list(online.buffers()) else []
        self._tau, self.every = tau, every

    @torch.no_grad()
    def follow(self) -> None:
        if self._tau == 1.0:
            torch._foreach_copy_(self._target, self._online)
        else:
            torch._foreach_lerp_(self._target, self._online, self._tau)
        for target, online in self._with_buffers:
            for old, new in zip(target.buffers(), online.buffers(), strict=True):
                old.copy_(new)
