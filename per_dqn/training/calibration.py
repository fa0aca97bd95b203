"""Fits the scaling to what has been collected. docs/scaling.md gives the reasons."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from per_dqn.agents.luck import Luck
from per_dqn.config import Settings
from per_dqn.config.settings import SUPPORT
from per_dqn.envs.task import Task
from per_dqn.networks.scaling import STEP_OFFSET, Scaling
from per_dqn.replay import Batch, Field, PrioritizedReplayBuffer
from per_dqn.replay.fields import Origin, Span
from per_dqn.replay.n_step import NStepWindow, Sink
from per_dqn.training import luck_trial, sensors
from per_dqn.training.rewards import Rewards

_FEWEST, _MOST = 250, 1000  # Transitions between fits.
# How far the categorical head reaches, each way. The scalar head takes the same unit: in spreads,
# the gaps between actions would be smaller than what one of Adam's steps moves a value by.
_SPREADS_IN_SUPPORT = 8.0
# The factor by which a sensor's scaling may be off before it moves. One that was taken over from
# another run stays unless the data are quite different.
_SLACK, _INHERITED_SLACK = 1.25, 4.0
_NARROWEST = 0.1  # In inherited spreads. Readings that cover less are in another unit.
_LEARNED = 0.1  # The sum of the updates' learning rates from which a network can follow a refit.
_LONGEST_UNDISCOUNTED = 2000  # Steps. Over more, the luck of an episode drowns its actions.
_TINY = np.finfo(np.float32).tiny
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_PLACES = np.sort(np.arange(sensors.SAMPLE_SIZE) * _GOLDEN_RATIO % 1)


def fields(settings: Settings) -> list[Field]:
    """What value scaling needs each transition to hold."""
    return [Span(), *[Origin()] * settings.normalize.robust] if settings.scales_values else []


def window(
    settings: Settings, scaling: Scaling, sink: Sink, fields: Sequence[Field]
) -> NStepWindow:
    """It follows the calibrator's choice of n and gamma, through views of the two switches."""
    flags = (scaling.one_step, scaling.undiscounted) if scaling.scales_values else ()
    switches = [flag.numpy().reshape(1) for flag in flags]
    return NStepWindow(settings.stored_steps, settings.agent.gamma, sink, fields, *switches)


class Calibrator:
    """The loop calls `refit` when `due` transitions have been added.

    `lengths` is the set of episode lengths so far, which the collector fills; 0 stands for a cut.
    """

    def __init__(
        self,
        settings: Settings,
        task: Task,
        scaling: Scaling,
        lengths: set[int],
        luck: Luck | None = None,
    ) -> None:
        self._settings, self._scaling, self._lengths, self._luck = settings, scaling, lengths, luck
        self._observations: Any = task.observations
        self._rewards = Rewards(settings.normalize.robust)
        self._seen, self._slack, self._inherited = 0, _SLACK, False
        self._wait: float = 0  # Transitions, from the first update to the first fit.
        self._may_stall = not len(task.observations.numeric)  # Whether a state can come back.
        self.due: float = 1 if scaling.scales_observations or scaling.scales_values else np.inf

    def refit(self, replay: PrioritizedReplayBuffer) -> None:
        scaling, added = self._scaling, replay.added
        if self._wait:
            self.due, self._wait = added + self._wait, 0
            return
        if len(self._observations.numeric):
            sample = _sample(replay)
            if scaling.scales_observations:
                self._fit_observations(sample.obs, self._observations.numeric)
            self._look_for_clock(sample)
        ids = replay.ids_since(self._seen)
        for part in np.array_split(ids, max(len(ids) // _MOST, 1)):
            self._read(replay.get(part))
        if scaling.scales_values:
            self._fit_values(replay)
        if self._luck:
            luck_trial.review(self._luck, scaling, sample, self._observations.numeric)
        pause = min(max(added // 16, _FEWEST), _MOST, added, max(replay.capacity // 2, 1))
        self._seen, self.due = added, added + pause

    def state_dict(self) -> dict[str, Any]:
        return {
            "seen": self._seen,
            "due": self.due,
            "slack": self._slack,
            "inherited": self._inherited,
            "wait": self._wait,
            "flat": self._scaling.flat,
            "may_stall": self._may_stall,
            "lengths": sorted({min(self._lengths), max(self._lengths)} if self._lengths else ()),
            "rewards": vars(self._rewards).copy(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rewards = Rewards(**state["rewards"])
        self._scaling.flat, self._may_stall = state["flat"], state["may_stall"]
        self._lengths.update(state["lengths"])
        self._seen, self.due, self._slack = state["seen"], state["due"], state["slack"]
        self._inherited, self._wait = state["inherited"], state["wait"]

    def inherit(self, state: dict[str, Any]) -> None:
        """Go on from another run's statistics, over a new buffer.

        A refit changes the policy, so the first waits for data, and for learning that can make up.
        """
        scaling, agent, train = self._scaling, self._settings.agent, self._settings.train
        pace = max(agent.lr, agent.lr_end or 0) * train.updates / train.every
        wait = max(_MOST, _LEARNED / pace) if pace else math.inf
        anew = {"seen": 0, "due": self.due, "slack": _INHERITED_SLACK}
        self.load_state_dict(state | anew | {"inherited": True, "wait": wait})
        if scaling.scales_values:  # What the other run was free to choose, this may not be.
            scaling.undiscounted &= "gamma" in agent.fitted
            scaling.one_step &= bool(self._luck and self._luck.learns)
            if not agent.bound_values:
                _assign(scaling.bounds, [-math.inf, math.inf])

    def _fit_observations(self, obs: np.ndarray, which: np.ndarray) -> None:
        """The scaling moves only as far as it must, so that a sample's luck does not shake it."""
        centres, gains = self._scaling.centre.cpu().numpy(), self._scaling.gain.cpu().numpy()
        rows = self._observations.rows(obs)
        columns = np.flatnonzero(which & (rows != rows[0]).any(0))
        centre, spread = sensors.centre_and_spread(rows[:, columns])
        moves = spread > _TINY
        if self._inherited:  # A good policy keeps to a small part of what it was trained on.
            gain = gains[columns].astype(float)
            reach = np.maximum(spread, np.abs(centre - centres[columns])) * gain
            moves &= (reach > self._slack) | (np.ptp(rows[:, columns], axis=0) * gain < _NARROWEST)
        columns, centre, spread = columns[moves], centre[moves], spread[moves]
        slack = np.where(gains[columns] > 0, self._slack, 1)
        leeway = (slack - 1) * spread
        centres[columns] = centres[columns].clip(centre - leeway, centre + leeway)
        gains[columns] = gains[columns].clip(1 / (spread * slack), slack / spread)
        _assign(self._scaling.centre, centres)
        _assign(self._scaling.gain, gains)

    def _look_for_clock(self, sample: Batch) -> None:
        going = sample.discount > 0
        if going.any() and not self._may_stall:
            rows = (self._observations.rows(obs[going]) for obs in (sample.obs, sample.next_obs))
            self._may_stall = not sensors.has_clock(*rows)

    def _read(self, new: Batch) -> None:
        """What is rare would slip through a sample: a large reward, or a sensor's first move."""
        if self._scaling.scales_observations:
            silent = self._scaling.gain.cpu().numpy() == 0
            if silent.any():
                self._fit_observations(np.concatenate([new.obs, new.next_obs]), silent)
        if self._scaling.scales_values:
            origin, trusted = self._scaling.origin(new), new.demo if self._settings.demos else None
            self._rewards.add(new.reward, new.discount, new.span, origin, trusted)

    def _fit_values(self, replay: PrioritizedReplayBuffer) -> None:
        agent, scaling, rewards = self._settings.agent, self._scaling, self._rewards
        longest = math.inf if 0 in self._lengths else max(self._lengths, default=math.inf)
        bound_to_end = longest <= _LONGEST_UNDISCOUNTED and not self._may_stall
        scaling.undiscounted.fill_("gamma" in agent.fitted and bound_to_end)

        length = self._only_length()
        fit = rewards.fit(length > 0 or (not rewards.ends and scaling.gamma < 1), longest)
        spread = fit.spread
        if agent.actions == "discrete":
            if rewards.robust:  # The atoms, and the Huber loss's square part, must hold any error.
                spread = max(spread, fit.farthest / (_SPREADS_IN_SUPPORT - 1))
            unit = spread * _SPREADS_IN_SUPPORT / SUPPORT
        else:
            unit = spread
        scaling.flat = bool(unit <= _TINY)
        gain = 0.0 if scaling.flat else 1 / unit

        doubled = replay.added.bit_length() > self._seen.bit_length()
        if length and (doubled or scaling.clock[0] != length or not scaling.value[STEP_OFFSET]):
            self._fit_clock(replay, length)
        _assign(scaling.value, [fit.shift, gain, fit.step_offset])
        _assign(scaling.fence, [rewards.level, *rewards.fence])
        # A spread to spare lets errors near a bound cancel.
        bounds = np.add(fit.bounds, [-spread, spread]) * (gain or 1)
        _assign(scaling.bounds, bounds if agent.bound_values and gain else [-math.inf, math.inf])

    def _only_length(self) -> int:
        """The length at which every episode terminates, or 0."""
        fixed = len(self._lengths) == 1 and not self._settings.hindsight
        length = min(self._lengths) if fixed else 0
        # A stage may add endings that the collector has not seen.
        return length if 0 < self._rewards.ends * length <= self._rewards.count else 0

    def _fit_clock(self, replay: PrioritizedReplayBuffer, length: int) -> None:
        """Learning does without this. It lets Q-values be told with the step offset put back."""
        clock, gamma = self._scaling.clock, self._settings.agent.gamma
        weights, steps_left = np.zeros(len(clock) - 2), (length + 1) / 2
        if len(weights):
            period = length * self._settings.num_envs  # In whole periods, each step is as common.
            count = min(len(replay), period * max(min(len(replay), _MOST) // period, 1))
            batch = replay.get(np.arange(replay.added - count, replay.added))
            obs, next_obs = map(self._observations.rows, (batch.obs, batch.next_obs))
            going, steps = batch.discount > 0, batch.span.copy()
            discounted = going & (batch.discount < 1)
            steps[discounted] = np.log(batch.discount[discounted]) / np.log(gamma or 1)
            weights = sensors.read_clock(obs[going], next_obs[going], steps[going].round())
            steps_left -= obs.mean(0, dtype=float) @ weights
        _assign(clock, [length, steps_left, *weights])


def _sample(replay: PrioritizedReplayBuffer) -> Batch:
    """From all over the buffer, oldest first. The steps are uneven, so as to miss no cycle."""
    ids = replay.ids_since()
    if len(ids) > sensors.SAMPLE_SIZE:
        ids = ids[(_PLACES * len(ids)).astype(int)]
    return replay.get(ids)


def _assign(buffer: Tensor, values: Any) -> None:
    buffer.copy_(torch.as_tensor(np.asarray(values, float), dtype=torch.float32, device="cpu"))
