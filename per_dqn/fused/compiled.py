"""One function of a learner, compiled for the shapes and the Python state that it met."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from per_dqn.agents.learner import Learner
from per_dqn.fused.guards import Guards, trainable
from per_dqn.fused.program import Program
from per_dqn.fused.purity import Inspector
from per_dqn.fused.record import Recorder
from per_dqn.fused.refusal import NotFusable
from per_dqn.guest import generators
from per_dqn.guest.modes import own_torch

_TRIALS = 3


class Compiled:
    """Record, lower, and try against torch. None of that leaves a trace in the learner.

    `call` takes a tensor for each example.
    """

    def __init__(
        self,
        learner: Learner,
        call: Callable[..., Tensor],
        examples: Sequence[np.ndarray],
        learns: bool,
        threads: int,
    ) -> None:
        self._learner, self._call, self._learns = learner, call, learns
        try:
            with own_torch(learner.threads), torch.set_grad_enabled(learns), generators.kept():
                self._compile(examples, threads)
        except Exception as error:  # If the fault is the agent's own, torch will raise it again.
            raise NotFusable(f"compiling it raised {error!r}") from error
        self.inputs = [np.array(example) for example in examples]
        self.program.bind(self.inputs)

    def run(self) -> np.ndarray:
        """Gives the same array each time."""
        for draw in self._draws:
            draw()
        if self.program.run():
            raise IndexError("an index is out of range, such as an action that the task lacks")
        return self._output

    def _mode(self) -> Any:
        return self._learner.in_training_mode() if self._learns else nullcontext()

    def _compile(self, examples: Sequence[np.ndarray], threads: int) -> None:
        inspector, tensors = Inspector(self._learner, self._call), list(map(torch.tensor, examples))
        recorder = Recorder(tensors, inspector.reach.addresses)
        if self._learns:
            weights = [x for adam in self._learner.optimizers.values() for x in adam.parameters]
            inspector.reach.facts.append(trainable(weights))
        with self._mode(), inspector.undoing(), recorder.recording(), inspector.watching():
            result = self._call(*tensors)
        nodes, self._output = recorder.finish(result)
        self.guards = Guards(inspector.reach.facts)
        self._draws, self._written = recorder.draws, recorder.written
        self.program = Program(nodes, recorder.inputs, threads)
        # Rounding can flip a ReLU in one trial. A real difference shows in all of them.
        if not any(self._agrees(examples, seed) for seed in range(_TRIALS)):
            raise NotFusable("a trial of the compiled code differs from torch's result")

    def _agrees(self, examples: Sequence[np.ndarray], seed: int) -> bool:
        """With other data than were recorded, and the same noise, both change the same things."""
        rng = np.random.default_rng(seed)
        arrays = [_shaken(example, rng) for example in examples]

        def on_torch() -> np.ndarray:
            with self._mode():
                return self._call(*map(torch.tensor, arrays)).detach().numpy()

        self.program.bind(arrays)
        with self._shaken_state(rng):
            expected, found = (self._outcome(run, seed) for run in (on_torch, self.run))
        return all(map(_close, expected, found))

    def _outcome(self, run: Callable[[], np.ndarray], seed: int) -> list[np.ndarray]:
        torch.default_generator.manual_seed(seed)
        with _restored(self._written) as before:
            result = run().astype(float)
            changes = [
                (new.double() - old).numpy() for new, old in zip(self._written, before, strict=True)
            ]
        return [result[:-2], result[-2:], *changes, torch.rand(2).numpy()]

    @contextmanager
    def _shaken_state(self, rng: np.random.Generator) -> Iterator[None]:
        """A new agent's targets equal its networks, and its scaling is zero: both hide faults."""
        learner = self._learner
        weights = [each.detach() for each in learner.networks.parameters()]
        scaling = [each for each in learner.scaling.buffers() if each.is_floating_point()]
        squares = [each for adam in learner.optimizers.values() for each in adam.squares]
        with _restored([*weights, *scaling, *squares]):
            for tensor in weights + scaling:
                factors = 0.5 + torch.as_tensor(rng.random(tensor.shape, np.float32))
                tensor.copy_(factors * (tensor + 0.1 * (tensor == 0)).clamp(-1e30, 1e30))
            for square in squares:
                square.fill_(0.01)  # From 0, Adam would keep only the sign of each gradient.
            yield


@contextmanager
def _restored(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    saved = [tensor.clone() for tensor in tensors]
    try:
        yield saved
    finally:
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.copy_(value)


def _shaken(example: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    moved = np.roll(example, 1, 0) if example.ndim else example
    if example.dtype.kind == "f":
        moved = moved * rng.uniform(0.5, 1, example.shape)
    return np.array(moved, example.dtype, order="C")


def _close(expected: np.ndarray, found: np.ndarray) -> bool:
    finite = np.isfinite(expected)
    gap, size = np.linalg.norm(found[finite] - expected[finite]), np.linalg.norm(expected[finite])
    return bool(gap <= 2e-3 * size + 1e-6 * np.sqrt(expected.size))
