"""`explore=deep`: go to where an action has seldom been tried, however far away that is."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from per_dqn.agents import architecture, losses
from per_dqn.agents.dqn import DQN
from per_dqn.agents.exploration import EpsilonGreedy, Explorer, Masks
from per_dqn.agents.haste import Haste, WiderGaps
from per_dqn.agents.learner import Objective
from per_dqn.agents.memory import best_of
from per_dqn.agents.recurrent import RecurrentDQN
from per_dqn.agents.schedules import Linear
from per_dqn.agents.transfer import NEXT_LEGAL, Tensors
from per_dqn.config import Settings
from per_dqn.config.settings import SUPPORT
from per_dqn.envs.task import Task
from per_dqn.replay import Batch, Field
from per_dqn.replay.counts import Counts
from per_dqn.replay.fields import Mask

_HIDDEN = (64, 64)
_FIRST_LOGIT = -5.0  # So that an untrained guide does not outvote the counts.
_FADING = 0.98  # Of a novelty, for each step that it lies away.
_WORTH = 2 * SUPPORT  # Of an untried action, in learned units: twice that of any one reward.
_NOTABLE = 0.05  # Below this promise, an n-step return may skip a state.
_LONGEST_TURN = 1000  # Steps of seeking, or of greedy play, in an episode that goes on and on.
# Under haste, the share of steps for turns that seek to their end: at first, and from half way on.
_SHARES_IN_HASTE = 0.5, 0.02
_LOOP, _BREAKING_OUT = 8, 0.5  # The most steps in a loop, and epsilon within one.


class DeepDQN(DQN):
    """Q is learned as ever, from the task's rewards alone. A second network guides the collecting.

    An action's novelty falls from 1 with its count. Its promise is the greatest novelty that it
    leads to, faded by the distance. A maximum, unlike a sum, can't be earned by staying in noise.
    """

    explores = "deep"

    def __init__(self, settings: Settings, task: Task, device: torch.device | str = "cpu") -> None:
        super().__init__(settings, task, device)
        agent, actions = self.settings, task.actions.size
        guide = architecture.reader(
            settings, task.observations, actions, hidden=_HIDDEN, dueling=False
        )
        self.guide = self.add_network("guide", guide)
        self.counts = Counts(math.prod(task.observations.shape), actions)
        may_hasten = "gamma" in agent.fitted and settings.scales_values and not settings.demos
        self.haste = Haste(may_hasten, settings.num_envs)
        # Munchausen widens gaps itself. Twice over, a better action could stay suppressed.
        wider = WiderGaps(self.rule) if agent.rule in ("double", "max") else self.rule
        self._hastens, self._rules = False, (self.rule, wider)
        self._next_novelty = torch.ones(agent.batch_size, actions, device=device)
        self._steeper = torch.ones((), device=device)  # What each step's discount is multiplied by.

    @classmethod
    def fields(cls, settings: Settings, task: Task) -> list[Field]:
        """A gap is measured from the best action that was legal."""
        fields = super().fields(settings, task)
        lacks_mask = task.masked and not any(field.name == Mask.name for field in fields)
        return [*fields, Mask(task.actions.size)] if lacks_mask else fields

    def objectives(self) -> list[Objective]:
        first, *others = super().objectives()
        return [Objective(self._assess_both, [*first.optimizers, "guide"]), *others]

    def _assess_both(self, batch: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """The priority is the error of what the explorer maximises, so news of either spreads."""
        errors, loss, values = self.assess(batch)
        with torch.no_grad():
            promise = torch.maximum(self._next_novelty, self._logits(batch.next_obs).sigmoid())
            promise = promise * batch.extras.get(NEXT_LEGAL, 1)
            wanted = _FADING * (batch.discount > 0) * promise.amax(1)
            if "too good" in batch.extras:  # Only going back can tell a treasure from a glitch.
                wanted = torch.where(batch.extras["too good"], 1.0, wanted)
        logits = self._logits(batch.obs).gather(1, batch.action.unsqueeze(1)).squeeze(1)
        if self._hastens:  # An uncut return may have passed a novelty by, and so is a lower bound.
            wanted = torch.maximum(wanted, (batch.span > 1) * logits.detach().sigmoid())
        cross_entropy = torch.logaddexp(logits, torch.zeros_like(logits)) - wanted * logits
        errors = errors + _WORTH * (wanted - logits.detach().sigmoid()).abs()
        return errors, loss + losses.weighted_mean(cross_entropy, batch.weights), values

    def prepare(self, raw: Tensors) -> Tensors:
        """Under haste only an episode's last step has a reward, so stored ones convert."""
        if not self.scaling.scales_values:
            return super().prepare(raw)
        steeper = self._steeper ** (raw.span - 1)
        hastened = {
            "reward": raw.reward * steeper,
            "discount": raw.discount * steeper * self._steeper,
        }
        batch = super().prepare(raw._replace(**hastened))
        too_good = self.scaling.too_good(raw.reward, raw.span, self.scaling.origin(raw))
        return batch.with_extras({**batch.extras, "too good": too_good})

    def update(self, batch: Batch, lr: float) -> np.ndarray:
        self._next_novelty.copy_(torch.from_numpy(self._novelty(batch.next_obs)))
        self._steeper.fill_(min(self.haste.gamma / self.settings.gamma, 1))
        self._hastens = self.haste.way > 0
        self.rule = self._rules[self.haste.loops]
        return super().update(batch, lr)

    def outlook(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each action's value, and its promise."""
        values, ahead = self._foresee(observations)
        return values, np.maximum(self._novelty(observations), ahead)

    def build_explorer(
        self, settings: Settings, seed: Any, epsilon: Callable[[int], float] | None = None
    ) -> Explorer:
        scheduled = Linear(*self.settings.epsilons(settings.horizon))
        return Seeking(self, epsilon or scheduled.at, settings.horizon, settings.num_envs, seed)

    def _foresee(self, observations: np.ndarray) -> Any:
        """In one call, which is one wait for a device."""
        return np.array(self.runner.each(self._both, observations)).swapaxes(0, 1)

    def _both(self, obs: Tensor) -> Tensor:
        return torch.stack([self.policy.values(self.inputs(obs)), self._ahead(obs)], 1)

    def _ahead(self, obs: Tensor) -> Tensor:
        return self._logits(self.inputs(obs)).sigmoid()

    def _logits(self, obs: Tensor) -> Tensor:
        """Of the promise that lies past each action."""
        return self.guide(obs) + _FIRST_LOGIT

    def _novelty(self, observations: np.ndarray) -> np.ndarray:
        return 1 / np.square(1 + self.counts.of(observations))


class RecurrentDeepDQN(RecurrentDQN, DeepDQN):
    """Both keys. The guide has no memory, since the counts have none."""

    def _foresee(self, observations: Any) -> Any:
        return self.values(observations), self.runner.each(self._ahead, observations)


class Seeking(EpsilonGreedy):
    """Takes the action whose value and promise together are the greatest, and counts it.

    Once rewards are known, every other episode is greedy, so that Q is tried where it will be used.
    Either rule can repeat a few steps until the time is up, so in a loop it also acts at random.

    Under haste most turns are brief: they seek for as long as the way to the goal takes, and end
    greedily. Their returns are not cut, since one-step targets never see that a loop goes nowhere
    if two states look alike.
    """

    def __init__(
        self,
        learner: DeepDQN,
        epsilon: Callable[[int], float],
        horizon: int,
        num_envs: int,
        seed: Any,
    ) -> None:
        actions = learner.task.actions.size
        super().__init__(self._most_promising, actions, epsilon, None, num_envs, seed, True)
        self._learner, self._counts, self._haste = learner, learner.counts, learner.haste
        self._recent: list[list[int]] = [[] for _ in range(num_envs)]  # Checksums of steps.
        self._clocks = np.zeros(num_envs, np.int64)  # Even turns seek. An ending skips to the next.
        self._brief = [False] * num_envs
        self._share, self._horizon = Linear(*_SHARES_IN_HASTE, horizon / 2), horizon
        self._head_start = 0.0  # The share of that schedule's run that earlier runs have done.
        self._owed = 0.0  # Steps, to the turns that seek to their end.

    def act(self, observations: Sequence[np.ndarray], step: int, masks: Masks = None) -> list[Any]:
        rows: Any = np.array(observations)
        actions = super().act(rows, step, masks)
        self._counts.add(rows, np.array(actions))
        if self._haste.way:
            share = self._share.at(step + round(self._head_start * self._horizon))
            self._owed += len(rows) * share - self._brief.count(False)
        return actions

    def strayed(self, env_index: int) -> bool:
        return not self._brief[env_index] and super().strayed(env_index)

    def note(self, env_index: int, reward: float) -> dict[str, Any]:
        self._haste.note(env_index, reward)
        self._clocks[env_index] += 1
        return {}

    def episode_ended(self, env_index: int) -> None:
        super().episode_ended(env_index)
        self._haste.episode_ended(env_index)
        self._recent[env_index] = []
        self._clocks[env_index] += -self._clocks[env_index] % _LONGEST_TURN
        seeks_to_the_end = self._owed > 0 and not self._clocks[env_index] // _LONGEST_TURN % 2
        self._brief[env_index] = self._haste.way > 0 and not seeks_to_the_end

    def inherit(self, state: dict[str, Any], progress: float) -> None:
        """Without the counts, every action would look untried again."""
        self._counts.load_state_dict(state["counts"])
        self._haste.inherit(state["haste"])
        self._head_start = state["head_start"] + progress
        self._brief[:] = [self._haste.way > 0] * len(self._brief)

    def state_dict(self) -> dict[str, Any]:
        parts = {"counts": self._counts.state_dict(), "haste": self._haste.state_dict()}
        turns = {"clocks": self._clocks, "brief": self._brief, "owed": self._owed}
        turns |= {"recent": self._recent, "head_start": self._head_start}
        return super().state_dict() | parts | turns

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._counts.load_state_dict(state["counts"])
        self._haste.load_state_dict(state["haste"])
        self._recent = [list(each) for each in state["recent"]]
        self._head_start = state["head_start"]
        self._clocks[:], self._brief[:], self._owed = state["clocks"], state["brief"], state["owed"]

    def _most_promising(self, rows: np.ndarray, masks: Masks) -> list[Any]:
        values, promises = self._learner.outlook(rows)
        flat = self._learner.scaling.flat  # Then the values are nothing but the network's noise.
        free = flat or self._haste.way  # Under haste, nothing but time can be lost.
        actions = best_of(promises if free else values + _WORTH * promises, masks)
        for index, greedy in enumerate(best_of(values, masks)):
            if not flat and not self._seeks(index):
                actions[index] = greedy
            if (
                self._loops(index, rows[index], actions[index])
                and self._rng.random() < _BREAKING_OUT
            ):
                legal = range(values.shape[1]) if masks is None else masks[index].nonzero()[0]
                actions[index] = int(legal[int(self._rng.random() * len(legal))])
            if actions[index] != greedy or promises.item(index, greedy) > _NOTABLE:
                self._strayed.append(index)
        return actions

    def _seeks(self, index: int) -> bool:
        turn, steps = divmod(self._clocks.item(index), _LONGEST_TURN)
        return not turn % 2 and not (self._brief[index] and steps >= self._haste.way)

    def _loops(self, index: int, obs: np.ndarray, action: int) -> bool:
        recent, checksum = self._recent[index], crc32(obs.data, action)
        self._recent[index] = [checksum, *recent[: _LOOP - 1]]
        self._haste.loops |= recent.count(checksum) > 1  # One repeat may be a coincidence.
        return checksum in recent
