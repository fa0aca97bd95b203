"""Between the task's units and those that the networks learn in."""

import numpy as np
import torch
from torch import Tensor, nn

LIMIT = 5.0  # Scaled observations are cut off this many deviations from their centre.
SHIFT, GAIN, STEP_OFFSET = range(3)  # The entries of `value`.


class Scaling(nn.Module):
    """Part of the policy. The calibrator fits its buffers, in place; what is off has none.

    `numeric` marks the measurements among a row's last columns. The others pass unchanged.
    """

    centre: Tensor
    gain: Tensor
    limit: Tensor
    value: Tensor

    def __init__(self, numeric: np.ndarray | None, scales_values: bool) -> None:
        super().__init__()
        self.scales_observations = numeric is not None and bool(numeric.any())
        self.scales_values = scales_values
        if self.scales_observations:
            measured = torch.from_numpy(numeric)
            self.register_buffer("centre", torch.zeros(len(measured)))
            # Until there is data a measurement counts for nothing, whatever its unit.
            self.register_buffer("gain", (~measured).float())
            self.register_buffer("limit", torch.where(measured, LIMIT, torch.finfo().max))
        if scales_values:
            self.register_buffer("value", torch.tensor([0.0, 1.0, 0.0]))

    def observations(self, obs: Tensor) -> Tensor:
        if not self.scales_observations:
            return obs
        first = obs.shape[1] - len(self.centre)
        if first:  # Images come before the rest.
            return torch.cat([obs[:, :first], self.observations(obs[:, first:])], 1)
        return ((obs - self.centre) * self.gain).clamp(-self.limit, self.limit)

    def rewards(self, reward: Tensor, discount: Tensor, span: Tensor) -> Tensor:
        """The rewards under which the network's values come out as `(Q - shift) * gain`."""
        shift, gain, step_offset = self.value.unbind()
        return (reward - step_offset * span - shift * (1 - discount)) * gain

    def in_users_units(self, values: Tensor, obs: Tensor) -> Tensor:
        """`values` is [batch, actions], for the scaled observations `obs`."""
        if not self.scales_values:
            return values
        shift, gain, _ = self.value.unbind()
        return shift + torch.where(gain > 0, values / gain, 0.0)
