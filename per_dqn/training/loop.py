"""The training loop, the same for every agent, scheme and backend."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from per_dqn.agents.learner import Learner
from per_dqn.agents.schedules import Linear
from per_dqn.config import Settings
from per_dqn.fused.step import FusedStep, obstacle
from per_dqn.replay import PrioritizedReplayBuffer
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
        self.calibrator = Calibrator(settings, learner.task, learner.scaling, collector.lengths)
        self.step = 0
        self.recent_updates: deque[tuple[Any, ...]] = deque(maxlen=32)  # For the curves.

    def run(self, watcher: Watcher) -> None:
        """Train to the last step. The watcher logs, evaluates and saves when it is due."""
        collector, schedule = self.collector, self.settings.train
        starts, every, updates = schedule.learning_starts, schedule.every, range(schedule.updates)
        batch_size, learn = self.settings.agent.batch_size, self._fastest_learn()
        for step in range(self.step + 1, self.settings.steps + 1):
            self.step = step
            collector.step(step)
            if step > starts and step % every == 0 and self.replay.added:
                if self.replay.added >= self.calibrator.due:
                    self.calibrator.refit(self.replay)
                for _ in updates:
                    learn(batch_size, step)
            if step >= watcher.next_step and watcher.visit(step):
                return

    def learn(self, batch_size: int, step: int) -> None:
        replay, learner = self.replay, self.learner
        batch = replay.sample(batch_size, beta=self.beta.at(step))
        td_errors = learner.update(batch, lr=self.lr.at(step))  # Weighted by batch.weights.
        replay.update_priorities(batch.ids, td_errors)
        self._remember(batch.ids, batch.weights, td_errors)

    def state_dict(self) -> dict[str, Any]:
        device = self.learner.device
        return {
            "step": self.step,
            "collector": self.collector.state_dict(),
            "replay": self.replay.state_dict(),
            "learner": self.learner.state_dict(),
            "calibrator": self.calibrator.state_dict(),
            "recent_updates": [np.array(each) for each in zip(*self.recent_updates, strict=True)],
            "torch_rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns what the user should be warned of."""
        self.step = state["step"]
        self.replay.load_state_dict(state["replay"])
        self.learner.load_state_dict(state["learner"])
        if "calibrator" in state:
            self.calibrator.load_state_dict(state["calibrator"])
        self.recent_updates.extend(zip(*state.get("recent_updates", ()), strict=True))
        warnings = self.collector.load_state_dict(state["collector"])
        torch.set_rng_state(torch.as_tensor(state["torch_rng"]))
        if self.learner.device.type == "cuda" and state["cuda_rng"] is not None:
            torch.cuda.set_rng_state(torch.as_tensor(state["cuda_rng"]), self.learner.device)
        return warnings

    def _fastest_learn(self) -> Callable[[int, int], None]:
        """`learn`, as one compiled call if it and all that it calls are unedited."""
        if not self.learner.twin or obstacle(self):
            return self.learn
        fused = FusedStep(self.replay, self.learner.twin)

        def learn(batch_size: int, step: int) -> None:
            if fused.ready(batch_size):
                self._remember(*fused.run(self.beta.at(step), self.lr.at(step)))
            else:
                self.learn(batch_size, step)

        return learn

    def _remember(self, *ids_weights_errors: Any) -> None:
        learner = self.learner
        report = self.replay.added, learner.loss, learner.mean_value
        self.recent_updates.append(ids_weights_errors + report)
