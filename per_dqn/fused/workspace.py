"""The spare memory and the threads that one agent's layers share."""

import functools
from collections.abc import Callable, Iterable, Iterator

from per_dqn.fused import algebra
from per_dqn.fused.program import Call, side_by_side

_WORTH_A_THREAD = 8_000_000  # Multiply-adds. Less would be done before the thread has woken.


class Workspace:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.multiply_adds = 0  # Of the calls so far, padding included.
        # Gives the same matrix again for the same name and shape, which keeps a step in the cache.
        self.scratch = functools.cache(lambda _name, *shape: algebra.staggered(*shape))

    def share(
        self, work: int, count: int, unit: int, calls: Callable[[slice], Iterable[Call]]
    ) -> Iterator[Call]:
        """The calls for `count` independent results, cut at multiples of `unit` among the threads.

        Each result is one thread's sum, so the number of threads does not change its bits.
        """
        self.multiply_adds += work
        lanes = max(1, min(self._threads, work // _WORTH_A_THREAD))
        each = algebra.round_up(-(-count // lanes), unit)
        parts = [calls(slice(start, min(start + each, count))) for start in range(0, count, each)]
        yield from parts[0] if len(parts) == 1 else [side_by_side(parts)]
