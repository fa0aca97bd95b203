"""The training loop, the same for every agent, scheme and backend."""

from collections import deque
from typing import Any, Protocol

import numpy as np

from per_dqn.agents.learner import Learner
from per_dqn.agents.schedules import Linear
from per_dqn.config import Settings
from per_dqn.guest import generators
from per_dqn.guest.modes import own_torch
from per_dqn.replay import Batch, PrioritizedReplayBuffer
from per_dqn.training.calibration import Calibrator
from per_dqn.training.collector import Source


class Watcher(Protocol):
    next_step: int

    def visit(self, step: int) -> bool:
        """Returns whether the run ends here."""


class Trainer:
    def __init__(
        self,
        settings: Settings,
        collector: Source,
        replay: PrioritizedReplayBuffer,
        learner: Learner,
    ) -> None:
        self.settings = settings
        self.collector, self.replay, self.learner = collector, replay, learner
        agent, horizon = settings.agent, settings.horizon
        self.beta = Linear(settings.beta, settings.beta_end, horizon)
        self.lr = Linear(agent.lr, agent.lr if agent.lr_end is None else agent.lr_end, horizon)
        self.calibrator = Calibrator(
            settings, learner.task, learner.scaling, collector.lengths, learner.luck
        )
        self.step = 0
        self.recent_updates: deque[tuple[Any, ...]] = deque(maxlen=32)  # For the curves.
        self._batch_size = agent.batch_size
        self._batch: Batch | None = None  # Each draw refills it.
        self._huber_delta = None if replay.floor is None else learner.head.movable_huber_delta()

    def run(self, watcher: Watcher | None = None) -> None:
        """Train to the last step. The watcher logs, evaluates and saves when it is due."""
        collector, replay, schedule = self.collector, self.replay, self.settings.train
        starts, every, updates = schedule.learning_starts, schedule.every, range(schedule.updates)
        for step in range(self.step + 1, self.settings.steps + 1):
            self.step = step
            collector.step(step)
            if step > starts and step % every == 0 and replay.added:
                if replay.added >= self.calibrator.due:
                    with own_torch(self.learner.threads):
                        self.calibrator.refit(replay)
                for _ in updates:
                    self.learn(self._batch_size, step)
            if watcher and step >= watcher.next_step and watcher.visit(step):
                return

    def learn(self, batch_size: int, step: int) -> None:
        replay, learner = self.replay, self.learner
        if self._huber_delta is not None:
            self._huber_delta.fill_(replay.floor or 0.0)
        self._batch = batch = replay.sample(batch_size, beta=self.beta.at(step), out=self._batch)
        td_errors = learner.update(batch, lr=self.lr.at(step))  # Weighted by batch.weights.
        replay.update_priorities(batch.ids, td_errors)
        drawn = batch.ids.copy(), batch.weights.copy(), td_errors, replay.added
        self.recent_updates.append(drawn + learner.latest_report)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "collector": self.collector.state_dict(),
            "replay": self.replay.state_dict(),
            "learner": self.learner.state_dict(),
            "calibrator": self.calibrator.state_dict(),
            "recent_updates": [np.array(each) for each in zip(*self.recent_updates, strict=True)],
            "generators": generators.state_dict(self.learner.device),
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns what the user should be warned of."""
        self.step = state["step"]
        self.replay.load_state_dict(state["replay"])
        self.learner.load_state_dict(state["learner"])
        if state["calibrator"]:
            self.calibrator.load_state_dict(state["calibrator"])
        self.recent_updates.extend(zip(*state["recent_updates"], strict=True))
        warnings = self.collector.load_state_dict(state["collector"])
        generators.load_state_dict(state["generators"], self.learner.device)
        return warnings
