"""What a user might write: a residual network with LayerNorm, a field, and a term in the loss."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from per_dqn.agents import DQN
from per_dqn.agents.transfer import Tensors
from per_dqn.replay import Field


class Residual(nn.Module):
    def __init__(self, input_shape: Sequence[int], outputs: int, width: int = 64) -> None:
        super().__init__()
        self.first = nn.Linear(input_shape[0], width)
        self.block = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.last = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, obs: Tensor) -> Tensor:
        features = self.first(obs)
        return self.last(features + self.block(features))


class Clock(Field):
    name = "clock"

    def read(self, env: Any) -> float:
        return float(env.length)


class Conservative(DQN):
    def assess(self, batch: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        errors, loss, values = super().assess(batch)
        return errors, loss + 0.01 * self.online(batch.obs).logsumexp(1).mean(), values
