"""What every agent's twin shares."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from per_dqn.agents.exploration import Masks
from per_dqn.agents.learner import Learner
from per_dqn.fused.algebra import round_up
from per_dqn.fused.inputs import FixedBatch, FixedObservation
from per_dqn.fused.optimizer import FlatAdam, tensors_of
from per_dqn.fused.program import Call, Program
from per_dqn.fused.refusal import NotFusable
from per_dqn.fused.stack import Stack, read_stack
from per_dqn.fused.tiles import TILE_COLUMNS
from per_dqn.fused.workspace import Workspace
from per_dqn.replay import Batch

_LEAD_OF_THE_TILES = 1.25  # Over torch's kernels, through a whole update.
_DISPATCH = 8e7  # What torch spends around its kernels, in multiply-adds.


class FusedTwin(abc.ABC):
    """Does a learner's work in its place, on the learner's own tensors."""

    def __init__(self, learner: Learner, threads: int) -> None:
        self.learner = learner
        self.batch, self._seen = FixedBatch(learner), FixedObservation(learner)
        self._space = Workspace(threads)
        self._parts: list[list[Call]] = []  # An update is the first so many of these.
        self._programs: list[Program] = []

    def update(self, batch: Batch, lr: float) -> np.ndarray:
        self.batch.fill(batch)
        if not self.step(self._programs, lr):
            raise ValueError("the batch holds an action that the task does not have")
        return self.batch.errors.copy()

    @property
    def is_faster(self) -> bool:
        """A tile takes as long for one sample as for a full row of them. Torch pads nothing."""
        padded = round_up(self.batch.size, TILE_COLUMNS)
        idle = 1 - _LEAD_OF_THE_TILES * self.batch.size / padded
        return idle * self._space.multiply_adds < _DISPATCH

    def programs(self, before: Sequence[Call] = (), after: Sequence[Call] = ()) -> list[Program]:
        """For `step`: each form that an update takes, between these other calls."""
        calls, programs = [*before], []
        for part in self._parts:
            calls += part
            programs.append(Program([*calls, *after]))
        return programs

    def step(self, programs: list[Program], lr: float) -> bool:
        """One update on `batch`. False if a call refused what it was given."""
        self.learner.updates += 1
        finished = programs[self._prepare_step(lr)].run()
        report = self.batch.report
        self.learner.note(report.loss, report.mean_value)
        return finished

    @abc.abstractmethod
    def act(self, observations: Sequence[np.ndarray], masks: Masks) -> list[Any]:
        """The best legal action for each observation."""

    def explore(self, observations: Sequence[np.ndarray]) -> list[np.ndarray]:
        raise NotImplementedError("only an actor adds noise to its own actions")

    @abc.abstractmethod
    def _prepare_step(self, lr: float) -> int:
        """Draw the noise and ready the optimisers. Returns the index of the last part due."""

    def _adopt(
        self, name: str, networks: Sequence[nn.Module], targets: Sequence[nn.Module] = ()
    ) -> tuple[FlatAdam, list[Stack]]:
        """Take over one of the learner's optimisers, and the networks that it trains."""
        stacks = [read_stack(network) for network in networks]
        tensors, lagging = tensors_of(*stacks), tensors_of(*map(read_stack, targets))
        if targets and [t.shape for t in tensors] != [t.shape for t in lagging]:
            raise NotFusable("a target network differs from the one that it follows")
        return FlatAdam(self.learner.optimizers[name], tensors, lagging), stacks
