"""`agent.conservatism`: keeps a policy near what a log has tried, where the log can't vouch.

A small network clones the logged rule. The less likely it finds an action, the fewer examples
stand behind that action's value, so the further the action must lead. The unit of that lead is
the size of the TD errors, which is what each of those examples is uncertain by. Untried actions
are barred around the logged states too, so that a policy which strays acts as the rule would.
"""

import math

import torch
from torch import Tensor, nn

from per_dqn.agents.learner import Learner
from per_dqn.agents.parts import Part
from per_dqn.agents.transfer import NEXT_LEGAL, Tensors
from per_dqn.networks import Network

_NAME = "logged_rule"
_ERROR_RATE = 0.01  # Of a running mean.
_RAREST = 0.01  # Beside the likeliest action. One that is rarer counts as never tried.
_MARGIN = 5.0  # In TD errors: how far an untried action's value is held below the best.
_WEIGHT = 5.0  # In TD errors: how hard a policy is held off untried actions.
_JITTER = 0.5  # In the features' deviations.
_FARTHEST = 2.5  # In the rule's deviations. A continuous action beyond counts as never tried.
_MOST_REMOTE = 5.0  # The logarithm of the most that a remote state multiplies the penalty by.
_LEAST_DEVIATION = 0.02  # For actions in [-1, 1].


class _Conservative(nn.Module, Part):
    optimizers = (_NAME,)
    error: Tensor  # The mean size of the TD errors.
    strength: Tensor

    def __init__(self, learner: Learner, outputs: int) -> None:
        super().__init__()
        self.rule = Network(learner.task.observations.shape, outputs)
        self.register_buffer("error", torch.zeros(()))
        # A tensor, so that logs of every size share one compiled program.
        self.register_buffer("strength", torch.tensor(learner.settings.conservatism), False)
        learner.add_network(_NAME, self, optional=True)

    def _note(self, errors: Tensor, batch: Tensors) -> None:
        with torch.no_grad():
            self.error.lerp_(_in_the_log(errors, batch), _ERROR_RATE)


class ConservativeQ(_Conservative):
    """For discrete actions. The greedy policy of the Q-network alone is then the cautious one.

    A rare action's reward is lowered, as its value's standard error grows by 1 / sqrt(chance).
    An untried one is never bootstrapped from (BCQ), and is held below the others (DQfD's margin).
    """

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner, learner.task.actions.size)
        self._values = lambda obs: learner.policy.values(obs)  # type: ignore[operator]

    def transform(self, batch: Tensors, lr: object) -> Tensors:
        with torch.no_grad():
            now, then = self._log_chances(batch.obs), self._log_chances(batch.next_obs)
            likeliest = now.amax(1)
            taken = now.gather(1, batch.action.unsqueeze(1)).squeeze(1)
            taken = torch.maximum(taken, likeliest + math.log(_RAREST))
            doubt = (-0.5 * taken).exp() - (-0.5 * likeliest).exp()
            reward = batch.reward - self.strength * self.error * doubt
            extras = {**batch.extras, NEXT_LEGAL: _supported(then)}
        return batch._replace(reward=reward).with_extras(extras)

    def add_loss(self, batch: Tensors, errors: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        self._note(errors, batch)
        with torch.no_grad():
            around = _around(batch.obs)
            supported = _supported(self._log_chances(around))
        values = self._values(around)
        best = values.masked_fill(~supported, -math.inf).max(1, keepdim=True).values
        shortfalls = (values - best + _MARGIN * self.error).relu().masked_fill(supported, 0.0)
        taken = self._log_chances(batch.obs).gather(1, batch.action.unsqueeze(1)).squeeze(1)
        cloning = -_in_the_log(taken, batch)
        return errors, loss + _WEIGHT * self.error * shortfalls.sum(1).mean() + cloning

    def _log_chances(self, obs: Tensor) -> Tensor:
        return self.rule(obs.float()).log_softmax(1)


class ConservativeActor(_Conservative):
    """For continuous actions: TD3+BC, with distances in the rule's own deviation in each state.

    So a rule that never varies is cloned, and one that acts at random hardly binds.
    """

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner, 2 * learner.task.actions.size)
        self._act = lambda obs: learner.policy(obs)
        self._is_scaled = learner.scaling.scales_observations

    def add_loss(self, batch: Tensors, errors: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        self._note(errors, batch)
        median, deviation = self._laplace(batch.obs)
        surprise = math.sqrt(2) * (batch.action - median).abs() / deviation + deviation.log()
        # Weighted so, the median is fitted as well where the rule varies (Seitzer et al., 2022).
        return errors, loss + _in_the_log((surprise * deviation.detach()).mean(1), batch)

    def objective(self, obs: Tensor, action: Tensor, value: Tensor) -> Tensor:
        """For each row, the action's value less its penalty.

        A state counts by the rule's variance there, which leaves its best action as it is. Else
        the states where the rule is precise would take all of the actor's capacity.
        """
        around = _around(obs)
        distance, variance = self._distance(obs, action)
        strength = self.strength * _remoteness(obs) if self._is_scaled else self.strength
        near = value - self.error * strength * distance.square().sum(1)
        distance, variance_around = self._distance(around, self._act(around))
        beyond = self.error * _WEIGHT * (distance - _FARTHEST).relu().sum(1)
        return variance * near - variance_around * beyond

    def _distance(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            median, deviation = self._laplace(obs)
        return ((action - median.clamp(-1, 1)) / deviation).abs(), deviation.mean(1).square()

    def _laplace(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """A few random actions would widen a Gaussian, though they teach little."""
        median, spread = self.rule(obs.float()).chunk(2, 1)
        return median, _LEAST_DEVIATION + spread.sigmoid()


def _in_the_log(values: Tensor, batch: Tensors) -> Tensor:
    """Their mean. Priorities draw rare actions more often, which must not make them look usual."""
    return torch.dot(values, batch.weights) / batch.weights.sum()


def _remoteness(obs: Tensor) -> Tensor:
    """1 / sqrt(density) of a normal feature. At the log's edge the critics only extrapolate."""
    obs = obs.float()
    is_flag = ((obs - obs.amin(0)) * (obs.amax(0) - obs)).amax(0) == 0
    return (obs.square().masked_fill(is_flag, 0).amax(1) / 4).clamp(max=_MOST_REMOTE).exp()


def _around(obs: Tensor) -> Tensor:
    """States that are mostly near these, and sometimes far."""
    obs = obs.float()
    return obs + _JITTER * torch.randn_like(obs) * torch.randn_like(obs[:, :1]).square()


def _supported(log_chances: Tensor) -> Tensor:
    return log_chances >= log_chances.amax(1, keepdim=True) + math.log(_RAREST)
