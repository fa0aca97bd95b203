"""Between the task's units and those that the networks learn in."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Scaled observations are left as they are up to this many spreads from their centre.
_SQUASHED_FROM, _CUT_AT = 3.0, 5.0
_FARTHEST = 1e9  # Spreads.
SHIFT, GAIN, STEP_OFFSET = range(3)  # The entries of `value`.


class Scaling(nn.Module):
    """Part of the policy. A run fits its buffers, in place. What is switched off has none.

    `numeric` marks the measurements among a row's last columns. The others pass unchanged.
    """

    centre: Tensor
    gain: Tensor
    limit: Tensor
    value: Tensor
    clipping: Tensor  # A step's usual reward, and how far below and above it a reward can count.
    bounds: Tensor  # The lowest and the highest value that the rewards allow.
    clock: Tensor  # The episodes' length, and the bias and the weights that give the steps left.
    timetable: Tensor  # What the features that tell the time show at each step. Others are NaN.
    undiscounted: Tensor  # Whether gamma has become 1.
    widened: Tensor  # 1 if advantage learning has widened the gaps between values, and else 0.

    def __init__(
        self,
        numeric: np.ndarray,
        observations: bool,
        values: bool,
        gamma: float,
        robust: bool,
    ) -> None:
        super().__init__()
        self.scales_observations = observations and bool(numeric.any())
        self.scales_values, self._gamma, self._robust = values, gamma, robust
        self.register_buffer("widened", torch.zeros(()))
        if self.scales_observations:
            measured, limit = torch.from_numpy(numeric), _SQUASHED_FROM if robust else _CUT_AT
            self.register_buffer("centre", torch.zeros(len(measured)))
            # Until there is data a measurement counts for nothing, whatever its unit.
            self.register_buffer("gain", (~measured).float())
            self.register_buffer("limit", torch.where(measured, limit, torch.finfo().max))
        if values:
            self.register_buffer("value", torch.tensor([0.0, 1.0, 0.0]))
            self.register_buffer("clipping", torch.tensor([0.0, -math.inf, math.inf]))
            self.register_buffer("bounds", torch.tensor([-math.inf, math.inf]))
            self.register_buffer("clock", torch.zeros(2 + len(numeric)))
            self.register_buffer("timetable", torch.zeros(0, len(numeric)))
            self.register_buffer("undiscounted", torch.tensor(False))

    def set_timetable(self, table: Any) -> None:
        """Unlike the other buffers, it changes its shape."""
        table = self.timetable[:0] if table is None else table
        self.timetable = torch.as_tensor(table, dtype=torch.float32, device="cpu").to(
            self.value.device
        )

    @property
    def gamma(self) -> float:
        return 1.0 if self.scales_values and self.undiscounted.item() else self._gamma

    def observations(self, obs: Tensor) -> Tensor:
        if not self.scales_observations:
            return obs
        first = obs.shape[1] - len(self.centre)
        if first:  # Images come before the rest.
            return torch.cat([obs[:, :first], self.observations(obs[:, first:])], 1)
        scaled = (obs - self.centre) * self.gain
        within = scaled.clamp(-self.limit, self.limit)
        if not self._robust:
            return within
        beyond = scaled - within
        return within + beyond.sign() * beyond.abs().clamp(max=_FARTHEST).log1p()

    def origin(self, batch: Any) -> Any:
        """What was taken off the stored rewards. Where nothing is, the name is free for a user."""
        return batch.extras.get("origin", 0.0) if self.scales_values and self._robust else 0.0

    def rewards(
        self, reward: Tensor, discount: Tensor, span: Tensor, origin: Tensor | float = 0.0
    ) -> Tensor:
        """The rewards under which the network's values come out as `(Q - shift) * gain`."""
        (shift, gain, step_offset), (level, low, high) = self.value.unbind(), self.clipping.unbind()
        reward = self._excess(reward, span, origin).clamp(low, high) - (step_offset - level) * span
        return (reward - shift * (1 - discount)) * gain

    def is_clipped_above(self, reward: Tensor, span: Tensor, origin: Tensor | float) -> Tensor:
        """Which of these rewards do not count in full until they recur."""
        _, _, high = self.clipping.unbind()
        return self._excess(reward, span, origin) > high

    def bounded(self, values: Tensor, spare: Tensor | float = 0.0) -> Tensor:
        """Values to bootstrap from. Past the bounds, an error could only feed on itself."""
        if not self.scales_values:
            return values
        low, high = self.bounds.unbind()
        return values.clamp(low - spare, high + spare)

    def in_users_units(self, values: Tensor, obs: Tensor | None = None) -> Tensor:
        """`values` is [batch, actions], for the unscaled `obs`, or else for an average step."""
        if not self.scales_values:
            return values
        shift, gain, step_offset = self.value.unbind()
        values = shift + torch.where(gain > 0, values / gain, 0.0)
        return values + step_offset * self._span_left(obs) if step_offset else values

    def _excess(self, reward: Tensor, span: Tensor, origin: Tensor | float) -> Tensor:
        """Large terms that nearly cancel meet first, so that float32 keeps what is left."""
        return reward + (origin - self.clipping[0]) * span

    def _span_left(self, obs: Tensor | None) -> Tensor | float:
        """What a reward of 1 a step comes to, from here to the episode's end."""
        length, bias, weights = float(self.clock[0]), self.clock[1], self.clock[2:]
        gamma = self.gamma
        if not length:  # No episode has terminated.
            return 1 / ((1 - gamma) or 1e-3)
        if obs is None or not len(weights):
            steps = torch.arange(1, length + 1, device=weights.device).unsqueeze(0)
        elif len(self.timetable):
            unknown, table = self.timetable[0].isnan(), self.timetable.nan_to_num()
            gaps = (obs[:, None, -len(weights) :].float() - table) / (table.std(0) + unknown)
            steps = length - (gaps * ~unknown).square().sum(2).argmin(1, keepdim=True).float()
        else:
            steps = (bias + obs[:, -len(weights) :].float() @ weights[:, None]).round()
        steps = steps.clamp(1.0, length)  # The ONNX exporter fails on an int beside a float.
        return (steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma)).mean(1, keepdim=True)
