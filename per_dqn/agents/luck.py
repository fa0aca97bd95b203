"""Takes the luck of the next state out of targets. docs/scaling.md gives the reasons.

A small network learns the mean next observation `m`. The surprise `s' - m` has mean zero, so
taking any multiple of it off a reward leaves the best policy as it is. The multiple that removes
the most noise is the slope of the value at `m`, plus that of the reward.
"""

import enum
from collections.abc import Callable

import torch
from torch import Tensor, nn

from per_dqn.agents import losses
from per_dqn.agents.transfer import Tensors
from per_dqn.config import Settings
from per_dqn.config.settings import BUILT_IN_NETWORK
from per_dqn.envs.observations import VectorObservations
from per_dqn.envs.task import Task
from per_dqn.networks import Network
from per_dqn.networks.layers import ReLUOrSiLU

Values = Callable[[Tensor], Tensor]  # From observations to [batch, actions].

_MOST_COLUMNS = 200
NOISY = 0.03  # A sensor is noisy if this share of the variance of its changes can't be foreseen.
_ERROR_RATE, _NOISE_RATE = 0.005, 0.01  # Of running means.


class Stage(enum.IntEnum):
    UNTESTED, ON_TRIAL, ON, OFF = range(4)


class Luck(nn.Module):
    """Only one-step transitions that go on have a surprise. The calibrator sets the `stage`."""

    actions: Tensor
    unit: Tensor  # The usual size of each sensor's change, and of a reward.
    modelled: Tensor  # 0 for each sensor that follows a plain law, and 1 for the others.
    noise: Tensor  # The mean square of each sensor's surprise, in that unit.
    errors: Tensor  # The mean square of TD errors, with their luck and without.
    trial_updates: Tensor

    def __init__(self, task: Task, networks: nn.Module) -> None:
        super().__init__()
        self._activations = [each for each in networks.modules() if isinstance(each, ReLUOrSiLU)]
        sensors, actions = task.observations.shape[0], task.actions.size
        # Each sensor's mean change, the mean reward, and the reward's slope on each surprise.
        self.model = Network((sensors + actions,), 2 * sensors + 1, activation="silu")
        self.stage, self._masked = Stage.UNTESTED, task.masked
        self.register_buffer("actions", torch.arange(actions), persistent=False)
        self.register_buffer("unit", torch.ones(sensors + 1))
        self.register_buffer("modelled", torch.ones(sensors))
        self.register_buffer("noise", torch.ones(sensors))
        self.register_buffer("errors", torch.zeros(2))
        self.register_buffer("trial_updates", torch.zeros(()))

    @staticmethod
    def suits(settings: Settings, task: Task) -> bool:
        agent, observations = settings.agent, task.observations
        return (
            getattr(agent, "remove_luck", False)
            and ("n_step" in agent.fitted or agent.n_step == 1)
            and settings.scales_values
            and settings.network.target == BUILT_IN_NETWORK  # Another may have no slopes.
            and not settings.memory
            and isinstance(observations, VectorObservations)
            and bool(observations.numeric.any())
            and observations.shape[0] <= _MOST_COLUMNS
        )

    @property
    def learns(self) -> bool:
        return self.stage in (Stage.ON_TRIAL, Stage.ON)

    def turn_on(self) -> None:
        self.stage = Stage.ON
        for activation in self._activations:
            activation.smooth = True

    def forward(self, batch: Tensors, values: Values) -> tuple[Tensor, Tensor]:
        """Each transition's luck, in the units of its reward, and the model's loss."""
        applies = (batch.span == 1) * (batch.discount > 0).float()
        taken = self.actions.eq(batch.action.unsqueeze(1)) * 2.0
        outputs = self.model(torch.cat([batch.obs, taken], 1))
        means, reward_slopes = outputs.split([len(self.unit), len(self.noise)], 1)
        changes = (batch.next_obs - batch.obs) * self.modelled
        outcomes = torch.cat([changes, batch.reward.unsqueeze(1)], 1)
        misses = (outcomes / self.unit - means) * applies.unsqueeze(1)

        with torch.no_grad():
            surprises, reward_surprise = misses[:, :-1], misses[:, -1]
            self.noise.lerp_(surprises.square().sum(0) / applies.sum().clamp(min=1), _NOISE_RATE)
            # What is left of a sensor that can be foreseen is the model's error, and no luck.
            surprises = surprises * self.modelled * (self.noise > NOISY)
            jumps = surprises * self.unit[:-1]
        reward_luck = (reward_slopes * surprises).sum(1)
        squares = misses.square().sum(1) + (reward_surprise - reward_luck).square()

        expected = (batch.next_obs - jumps).requires_grad_()
        (slopes,) = torch.autograd.grad(self._best(values(expected), batch).sum(), expected)
        luck = reward_luck.detach() * self.unit[-1] + batch.discount * (slopes * jumps).sum(1)
        return luck, losses.weighted_mean(squares, batch.weights)

    @torch.no_grad()
    def note_errors(self, batch: Tensors, values: Values, predicted: Tensor, luck: Tensor) -> None:
        """For the trial: how much of the TD errors is luck."""
        next_value = self._best(values(batch.next_obs), batch)
        errors = batch.reward + batch.discount * next_value - predicted
        squares = torch.stack([errors, errors - luck]).square()
        self.errors.lerp_((squares * batch.weights).mean(1), _ERROR_RATE)
        self.trial_updates.add_(1)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(int(self.stage), device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.stage = Stage(int(state))

    def _best(self, values: Tensor, batch: Tensors) -> Tensor:
        """An illegal action's value was never learned, and the next mask is itself luck."""
        if self._masked:
            return values.gather(1, batch.action.unsqueeze(1)).squeeze(1)
        return values.amax(1)
