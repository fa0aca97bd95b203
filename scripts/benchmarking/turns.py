"""Times several programs in short alternating turns on one core.

A shared machine's speed drifts within seconds, so only turns taken side by side compare fairly.
Each contestant is an ordinary training run in a process of its own, held at its environment's
`step` between turns.
"""

import contextlib
import multiprocessing
import os
import pkgutil
import platform
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


@dataclass(frozen=True)
class Contestant:
    train: Callable[..., None]  # Runs for longer than it will be needed.
    env_class: str
    warm_up: int  # Steps before the first turn.
    turn: int  # Steps in one turn.
    calls_per_step: int = 1
    pinned: bool = True


@dataclass(frozen=True)
class Timing:
    speeds: list[float]  # Steps per second in each turn.
    megabytes: list[float]  # Resident memory after each turn.

    def over(self, other: "Timing") -> list[float]:
        return [own / theirs for own, theirs in zip(self.speeds, other.speeds, strict=True)]


def race(contestants: Mapping[str, Contestant], turns: int) -> dict[str, Timing]:
    context = multiprocessing.get_context("spawn")
    timings = {name: Timing([], []) for name in contestants}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes = {}
        for name, contestant in contestants.items():
            pipes[name], far_end = context.Pipe()
            process = context.Process(target=_compete, args=(contestant, far_end, folder))
            process.start()
            far_end.close()
            stack.callback(process.join)
            stack.callback(process.kill)
        for pipe in pipes.values():
            pipe.recv()
        for _ in range(turns):
            for name, pipe in pipes.items():
                pipe.send("go")
                seconds, resident = pipe.recv()
                timings[name].speeds.append(contestants[name].turn / seconds)
                timings[name].megabytes.append(resident / 1e6)
    return timings


def pin() -> None:
    """Keep this process, and what it starts, to one core."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def spread(values: Iterable[float], digits: int = 1) -> str:
    """The median and the range."""
    ordered = sorted(values)
    low, middle, high = ordered[0], statistics.median(ordered), ordered[-1]
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    names = list(header)
    lines = [names, ["---"] * len(names), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"


def machine() -> str:
    name = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    return f"{name}, {os.cpu_count()} cores, Python {platform.python_version()}"


def _compete(contestant: Contestant, pipe: Connection, folder: str) -> None:
    os.chdir(folder)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which killing this process leaks.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if contestant.pinned:
        os.environ.update(ONE_THREAD)
        pin()  # Before JAX starts threads, which would stay free to use other cores.
    # On one core, CPU time is the same as wall time, less what other programs took.
    clock = time.process_time if contestant.pinned else time.perf_counter
    env_class = pkgutil.resolve_name(contestant.env_class)
    step, calls_left, began = env_class.step, contestant.warm_up * contestant.calls_per_step, 0.0

    def counted_step(env: Any, action: Any) -> Any:
        nonlocal calls_left, began
        if not calls_left:
            pipe.send((clock() - began, psutil.Process().memory_info().rss))
            pipe.recv()
            calls_left, began = contestant.turn * contestant.calls_per_step, clock()
        calls_left -= 1
        return step(env, action)

    env_class.step = counted_step
    contestant.train()
