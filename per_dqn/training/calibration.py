"""Fits the scaling to what has been collected. docs/scaling.md gives the reasons."""

from typing import Any

import numpy as np
import torch

from per_dqn.config import Settings
from per_dqn.config.settings import SUPPORT
from per_dqn.envs.task import Task
from per_dqn.networks.scaling import STEP_OFFSET, Scaling
from per_dqn.replay import Field, PrioritizedReplayBuffer
from per_dqn.replay.fields import Span
from per_dqn.training.estimates import Returns, Sensors, read_clock

_FEWEST, _MOST = 250, 1000  # Transitions between fits.
# How far the categorical head reaches, each way. The scalar head takes the same unit: in spreads,
# the gaps between actions would be smaller than what one of Adam's steps moves a value by.
_SPREADS_IN_SUPPORT = 8.0


def fields(settings: Settings) -> list[Field]:
    """What value scaling needs each transition to hold."""
    return [Span()] if settings.scales_values else []


class Calibrator:
    """Reads each transition once, from the buffer. The loop calls `refit` when `due` are added.

    `lengths` is the set of episode lengths so far, which the collector fills.
    """

    def __init__(self, settings: Settings, task: Task, scaling: Scaling, lengths: set[int]) -> None:
        self._settings, self._scaling, self._lengths = settings, scaling, lengths
        self._observations: Any = task.observations
        self._sensors, self._returns = Sensors(), Returns()
        self._seen = 0
        self.due: float = 1 if scaling.scales_observations or scaling.scales_values else np.inf

    def refit(self, replay: PrioritizedReplayBuffer) -> None:
        scaling, added = self._scaling, replay.added
        ids = np.arange(max(self._seen, added - len(replay)), added)
        for new in map(replay.get, np.array_split(ids, max(len(ids) // _MOST, 1))):
            if scaling.scales_observations:
                self._sensors.add(self._observations.rows(new.obs))
            if scaling.scales_values:
                self._returns.add(new.reward, new.discount, new.span)
        if scaling.scales_observations:
            self._fit_observations()
        if scaling.scales_values:
            self._fit_values(replay)
        pause = min(max(added // 16, _FEWEST), _MOST, added, max(replay.capacity // 2, 1))
        self._seen, self.due = added, added + pause

    def state_dict(self) -> dict[str, Any]:
        return {
            "seen": self._seen,
            "due": self.due,
            "flat": self._scaling.flat,
            "lengths": sorted(self._lengths)[:2],  # All that matters is whether they differ.
            "sensors": vars(self._sensors).copy(),
            "returns": vars(self._returns).copy(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen, self.due, self._scaling.flat = state["seen"], state["due"], state["flat"]
        self.inherit(state)

    def inherit(self, state: dict[str, Any]) -> None:
        """Go on from another run's statistics, over a new buffer."""
        self._sensors, self._returns = Sensors(**state["sensors"]), Returns(**state["returns"])
        self._lengths.update(state["lengths"])

    def _fit_observations(self) -> None:
        numeric, sensors = self._observations.numeric, self._sensors
        self._scaling.centre.copy_(torch.from_numpy(np.where(numeric, sensors.mean, 0)))
        self._scaling.gain.copy_(torch.from_numpy(np.where(numeric, _gain(sensors.spread), 1)))

    def _fit_values(self, replay: PrioritizedReplayBuffer) -> None:
        agent, length = self._settings.agent, self._only_length()
        shift, spread, step_offset = self._returns.fit(with_step_offset=length > 0)
        if agent.kind == "dqn":
            spread *= _SPREADS_IN_SUPPORT / SUPPORT
        doubled = replay.added.bit_length() > self._seen.bit_length()
        if length and (doubled or not self._scaling.value[STEP_OFFSET]):
            self._fit_clock(replay, length)
        self._scaling.value.copy_(torch.tensor([shift, float(_gain(spread)), step_offset]))
        self._scaling.flat = not spread

    def _only_length(self) -> int:
        """The length at which every episode terminates, or 0.

        Only then can a sum be taken off each reward without making an early end look better.
        """
        fixed = len(self._lengths) == 1 and not self._settings.hindsight
        length = min(self._lengths) if fixed else 0
        # A stage may add endings that the collector has not seen, and so may demonstrations.
        return length if 0 < self._returns.ends * length <= self._returns.count else 0

    def _fit_clock(self, replay: PrioritizedReplayBuffer, length: int) -> None:
        """Learning does without this. It lets Q-values be told with the step offset put back."""
        clock, gamma = self._scaling.clock, self._settings.agent.gamma
        weights, steps_left = np.zeros(len(clock) - 2), (length + 1) / 2
        if len(weights):
            period = length * self._settings.num_envs  # In whole periods, each step is as common.
            count = min(len(replay), period * max(min(len(replay), _MOST) // period, 1))
            batch = replay.get(np.arange(replay.added - count, replay.added))
            obs, next_obs = map(self._observations.rows, (batch.obs, batch.next_obs))
            going = batch.discount > 0
            steps = batch.span if gamma == 1 else np.log(batch.discount + ~going) / np.log(gamma)
            weights = read_clock(obs[going], next_obs[going], steps[going].round())
            steps_left -= obs.mean(0, dtype=float) @ weights
        clock.copy_(torch.tensor([length, steps_left, *weights]))


def _gain(spread: Any) -> np.ndarray:
    """What has never varied says nothing, and counts for nothing."""
    return np.divide(1, spread, np.zeros_like(spread), where=spread > np.finfo(np.float32).tiny)
