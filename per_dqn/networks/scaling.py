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
    clock: Tensor  # The episodes' length, and the bias and the weights that give the steps left.

    def __init__(self, numeric: np.ndarray, observations: bool, values: bool, gamma: float) -> None:
        super().__init__()
        self.scales_observations = observations and bool(numeric.any())
        self.scales_values, self._gamma = values, gamma
        self.flat = False  # Whether rewards have never varied, so that all actions look alike.
        if self.scales_observations:
            measured = torch.from_numpy(numeric)
            self.register_buffer("centre", torch.zeros(len(measured)))
            # Until there is data a measurement counts for nothing, whatever its unit.
            self.register_buffer("gain", (~measured).float())
            self.register_buffer("limit", torch.where(measured, LIMIT, torch.finfo().max))
        if values:
            self.register_buffer("value", torch.tensor([0.0, 1.0, 0.0]))
            self.register_buffer("clock", torch.zeros(2 + len(numeric)))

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

    def in_users_units(self, values: Tensor, obs: Tensor | None = None) -> Tensor:
        """`values` is [batch, actions], for the unscaled `obs`, or else for an average step."""
        if not self.scales_values:
            return values
        shift, gain, step_offset = self.value.unbind()
        values = shift + torch.where(gain > 0, values / gain, 0.0)
        return values + step_offset * self._span_left(obs) if step_offset else values

    def _span_left(self, obs: Tensor | None) -> Tensor:
        """What a reward of 1 a step comes to, from here to the episode's end."""
        length, bias, weights = float(self.clock[0]), self.clock[1], self.clock[2:]
        if obs is None or not len(weights):
            steps = torch.arange(1, length + 1, device=weights.device).unsqueeze(0)
        else:
            steps = (bias + obs[:, -len(weights) :].float() @ weights[:, None]).round()
        steps, gamma = steps.clamp(1, length), self._gamma
        return (steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma)).mean(1, keepdim=True)
