"""Runs a learner on compiled code, for as long as that does what the learner's Python says."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from per_dqn.agents.backend import TorchBackend
from per_dqn.agents.learner import Learner
from per_dqn.agents.transfer import Tensors
from per_dqn.fused.compiled import Compiled
from per_dqn.fused.refusal import NotFusable
from per_dqn.replay import Batch, Field

_VARIANTS = 4  # Kept for one call, such as acting with noise and without.
# Compiling again takes about as long as this many updates on torch. The first few are free.
_UPDATES_FOR_A_COMPILATION, _FREE_COMPILATIONS = 500, 20


def fuse(
    learner: Learner,
    fields: Iterable[Field] = (),
    threads: int = 1,
    warn: Callable[[str], None] = print,
) -> "FusedBackend":
    """Make compiled code the learner's backend, or raise `NotFusable`. Print it to see the code.

    `fields` are those that batches will have. `warn` hears why, if it later falls back on torch.
    """
    if learner.device.type != "cpu":
        raise NotFusable("the compiler is for the CPU")
    backend, updates = FusedBackend(learner, threads, warn), learner.updates
    batch = _made_up(learner, fields)
    try:
        learner.updates = 1  # When little is due, and then when everything is.
        backend.compile_update(batch)
        learner.updates = math.lcm(*learner.periods)
        backend.compile_update(batch)
    finally:
        learner.updates = updates
    masks = [np.ones((1, learner.task.actions.size), bool)] * learner.task.masked
    backend.compile_each(learner.choose, [batch.obs[:1], *masks])
    learner.runner = backend
    return backend


class FusedBackend:
    """Where a number or an object that the code read has changed, it compiles the code again."""

    name = "fused"

    def __init__(self, learner: Learner, threads: int, warn: Callable[[str], None]) -> None:
        self._learner, self._threads, self._warn = learner, threads, warn
        self._variants: dict[Any, list[Compiled]] = {}
        self._recompilations = 0
        self._batch: Batch | None = None
        self._bound: dict[int, Compiled] = {}  # Those that read this batch.
        self._lr = np.zeros((), np.float32)

    def __str__(self) -> str:
        titles = {key: getattr(key[0], "__name__", "learn") for key in self._variants}
        programs = [(titles[key], each[0].program) for key, each in self._variants.items()]
        return "\n\n".join(f"# {title}\n{program}" for title, program in programs)

    def learn(self, batch: Batch, lr: float) -> np.ndarray:
        compiled = self._bound.get(self._due()) if batch is self._batch else None
        if not compiled or not compiled.guards.hold():
            try:
                compiled = self._bind(batch)
            except NotFusable as obstacle:
                return self._fall_back(obstacle).learn(batch, lr)
        self._lr[()] = lr
        return compiled.run().copy()

    def each(self, function: Callable[..., Tensor], *columns: Any) -> list[Any]:
        count = len(columns[0])
        variants = self._variants.get((function, len(columns), count))
        if not variants or not (compiled := variants[0]).guards.hold():
            try:
                compiled = self.compile_each(function, [np.array(rows) for rows in columns])
            except NotFusable as obstacle:
                return self._fall_back(obstacle).each(function, *columns)
        for index, place in enumerate(compiled.inputs):
            place[...] = columns[index][0] if count == 1 else columns[index]
        result = compiled.run()
        return result.tolist() if result.ndim == 1 else list(result.copy())

    def compile_update(self, batch: Batch) -> Compiled:
        learner, names = self._learner, tuple(batch.extras)

        def learn(*tensors: Tensor) -> Tensor:
            extras = dict(zip(names, tensors[6:-1], strict=True))
            return learner.learn(Tensors(*tensors[:6]).with_extras(extras), tensors[-1])

        def key() -> Any:
            return _layout(batch), *(p for p in learner.periods if learner.updates % p == 0)

        return self._compiled(key, learn, [*_columns(batch), np.array(0.01, np.float32)], True)

    def compile_each(self, function: Callable[..., Tensor], arrays: list[np.ndarray]) -> Compiled:
        return self._compiled(
            lambda: (function, len(arrays), len(arrays[0])), function, arrays, False
        )

    def _bind(self, batch: Batch) -> Compiled:
        """The program for this update, reading the batch where it lies."""
        periods, compiled = len(self._learner.periods), self.compile_update(batch)
        if batch is not self._batch or periods != len(self._learner.periods):
            self._bound.clear()
        arrays = [np.ascontiguousarray(column) for column in _columns(batch)]
        compiled.program.bind([*arrays, self._lr])
        # A copy would not follow when the batch is refilled.
        self._batch = batch if all(map(operator.is_, arrays, _columns(batch))) else None
        self._bound[self._due()] = compiled
        return compiled

    def _due(self) -> int:
        """A number that tells which of the learner's periods end at this update."""
        return math.gcd(self._learner.updates, math.lcm(*self._learner.periods))

    def _compiled(
        self, key: Callable[[], Any], call: Any, examples: list[np.ndarray], learns: bool
    ) -> Compiled:
        variants = self._variants.get(key(), [])
        compiled = next((each for each in variants if each.guards.hold()), None)
        if not compiled and variants:
            self._recompilations += 1
            allowed = _FREE_COMPILATIONS + self._learner.updates // _UPDATES_FOR_A_COMPILATION
            if self._recompilations > allowed:
                raise NotFusable(f"{variants[0].guards.changed()} keeps changing")
        compiled = compiled or Compiled(self._learner, call, examples, learns, self._threads)
        others = [each for each in variants if each is not compiled]
        self._variants[key()] = [compiled, *others][:_VARIANTS]  # Recording may find new periods.
        return compiled

    def _fall_back(self, obstacle: NotFusable) -> TorchBackend:
        self._warn(f"the run goes on with backend=torch: {obstacle}")
        self._learner.runner = backend = TorchBackend(self._learner)
        return backend


def _columns(batch: Batch) -> list[np.ndarray]:
    return [*batch[:6], *batch.extras.values()]


def _layout(batch: Batch) -> Any:
    return tuple(batch.extras), tuple((column.shape, column.dtype) for column in _columns(batch))


def _made_up(learner: Learner, fields: Iterable[Field]) -> Batch:
    observations, actions = learner.task.observations, learner.task.actions
    rows, rng = learner.settings.batch_size, np.random.default_rng(0)

    def column(shape: Sequence[int], dtype: Any, low: float = 0.1, high: float = 1) -> np.ndarray:
        values = rng.uniform(low, high, (rows, *shape))
        return (values if np.dtype(dtype).kind == "f" else values > 0.5).astype(dtype)

    obs, next_obs = (column(observations.shape, observations.dtype, -2, 2) for _ in range(2))
    action = column(actions.blank.shape, actions.blank.dtype, -1)
    if actions.kind == "discrete":
        action[:] = rng.integers(actions.size, size=rows)
    reward, discount, weights = column((), "f", -3, 3), column((), "f"), column((), "f")
    discount[::3] = 0
    batch = Batch(obs, action, reward, next_obs, discount, weights, np.arange(rows))
    return batch.with_extras({field.name: column(field.shape, field.dtype) for field in fields})
