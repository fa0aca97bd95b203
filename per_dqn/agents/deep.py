"""`explore=deep`: go to where an action has seldom been tried, however far away that is."""

from collections.abc import Callable, Sequence
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from per_dqn.agents import architecture, losses
from per_dqn.agents.dqn import DQN
from per_dqn.agents.exploration import EpsilonGreedy, Explorer, Masks
from per_dqn.agents.learner import Objective
from per_dqn.agents.memory import best_of
from per_dqn.agents.recurrent import RecurrentDQN
from per_dqn.agents.schedules import Linear
from per_dqn.agents.transfer import Tensors
from per_dqn.config import Settings
from per_dqn.envs.task import Task
from per_dqn.replay import Batch
from per_dqn.replay.counts import Counts

_HIDDEN = (64, 64)
_FADING = 0.98  # Of a novelty, for each step that it lies away.
_WORTH = 200.0  # Of an untried action, in learned units: twice what the rewards' spread allows.
_NOTABLE = 0.05  # Below this promise, a return may skip a state.
_POWER = 2
_LOOP, _BREAKING_OUT = 8, 0.5  # The most steps in a loop, and epsilon within one.


class DeepDQN(DQN):
    """Q is learned as ever, from the task's rewards alone. A second network guides the collecting.

    An action's novelty falls from 1 with its count. Its promise is the greatest novelty that it
    leads to, faded by the distance. A maximum, unlike a sum, can't be earned by staying in noise.
    """

    explores = "deep"

    def __init__(self, settings: Settings, task: Task, device: torch.device | str = "cpu") -> None:
        super().__init__(settings, task, device)
        actions, plain = task.actions.size, {"hidden": _HIDDEN, "dueling": False}
        guide = architecture.reader(settings, task.observations, actions, **plain)
        self.guide = self.add_network("guide", guide)  # The logit of the next state's promise.
        self.counts = Counts(int(np.prod(task.observations.shape)), actions)
        self._next_novelty = torch.ones(self.settings.batch_size, actions, device=device)

    def objectives(self) -> list[Objective]:
        first, *others = super().objectives()
        return [Objective(self._assess_both, [*first.optimizers, "guide"]), *others]

    def _assess_both(self, batch: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """The priority is the error of what the explorer maximises, so news of either spreads."""
        errors, loss, values = self.assess(batch)
        with torch.no_grad():
            promise = torch.maximum(self._next_novelty, self.guide(batch.next_obs).sigmoid())
            promise = promise * batch.extras.get("next_mask", 1)
            wanted = _FADING * (batch.discount > 0) * promise.amax(1)
        logits = self.guide(batch.obs).gather(1, batch.action.unsqueeze(1)).squeeze(1)
        cross_entropy = torch.logaddexp(logits, torch.zeros_like(logits)) - wanted * logits
        errors = errors + _WORTH * (wanted - logits.detach().sigmoid()).abs()
        return errors, loss + losses.weighted_mean(cross_entropy, batch.weights), values

    def update(self, batch: Batch, lr: float) -> np.ndarray:
        self._next_novelty.copy_(torch.from_numpy(self._novelty(batch.next_obs)))
        return super().update(batch, lr)

    def values(self, observations: Sequence[np.ndarray]) -> np.ndarray:
        return np.array(self.runner.each(self._values, observations))

    def promises(self, observations: np.ndarray) -> np.ndarray:
        return np.maximum(self._novelty(observations), self.runner.each(self._ahead, observations))

    def build_explorer(
        self, settings: Settings, seed: Any, epsilon: Callable[[int], float] | None = None
    ) -> Explorer:
        agent = self.settings
        start = max(agent.epsilon_start, agent.epsilon_end)
        scheduled = Linear(start, agent.epsilon_end, agent.epsilon_fraction * settings.horizon)
        return Seeking(self, epsilon or scheduled.at, settings.num_envs, seed)

    def _values(self, obs: Tensor) -> Tensor:
        return self.policy.values(self.inputs(obs))

    def _ahead(self, obs: Tensor) -> Tensor:
        return self.guide(self.inputs(obs)).sigmoid()

    def _novelty(self, observations: np.ndarray) -> np.ndarray:
        return (1 + self.counts.of(observations)) ** -_POWER


class RecurrentDeepDQN(RecurrentDQN, DeepDQN):
    """Both keys. The guide has no memory, since the counts have none."""


class Seeking(EpsilonGreedy):
    """Takes the action whose value and promise together are the greatest, and counts it."""

    def __init__(
        self, learner: DeepDQN, epsilon: Callable[[int], float], num_envs: int, seed: Any
    ) -> None:
        actions = learner.task.actions.size
        super().__init__(self._most_promising, actions, epsilon, None, num_envs, seed, True)
        self._learner = learner
        self._promise = 0.0
        self._recent = np.full((num_envs, _LOOP), -1)  # Checksums of observations and actions.

    def act(self, observations: Sequence[np.ndarray], step: int, masks: Masks = None) -> list[Any]:
        rows = np.array(observations)
        actions = super().act(rows, step, masks)  # type: ignore[arg-type]
        self._learner.counts.add(rows, np.array(actions))
        return actions

    def episode_ended(self, env_index: int) -> None:
        super().episode_ended(env_index)
        self._recent[env_index] = -1

    def metrics(self, step: int) -> dict[str, float]:
        return super().metrics(step) | {"train/promise": self._promise}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"counts": self._learner.counts.state_dict(), "recent": self._recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._learner.counts.load_state_dict(state["counts"])
        self._recent[:] = state["recent"]

    def _most_promising(self, rows: np.ndarray, masks: Masks) -> list[Any]:
        values, promises = self._learner.values(rows), self._learner.promises(rows)
        actions = best_of(values + _WORTH * promises, masks)
        for index, greedy in enumerate(best_of(values, masks)):
            if self._loops(index, rows[index], actions[index]):
                legal = range(values.shape[1]) if masks is None else masks[index].nonzero()[0]
                actions[index] = int(legal[int(self._rng.random() * len(legal))])
            self._promise = promises.item(index, actions[index])
            if actions[index] != greedy or self._promise > _NOTABLE:
                self._strayed.append(index)
        return actions

    def _loops(self, index: int, obs: np.ndarray, action: int) -> bool:
        recent, checksum = self._recent[index], crc32(obs, action)
        repeats = checksum in recent.tolist()
        recent[1:], recent[0] = recent[:-1], checksum
        return repeats and self._rng.random() < _BREAKING_OUT
