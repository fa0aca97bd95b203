"""The buffer alone, beside cpprb and Tianshou. Run it on a quiet machine."""

import argparse
import itertools
import statistics
import timeit
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import psutil
from benchmarking.turns import machine, pin, spread, table

from per_dqn.cli.common import command, count
from per_dqn.errors import import_extra
from per_dqn.replay import FrameStorage, PrioritizedReplayBuffer, Proportional, Rank, Scheme
from per_dqn.replay.n_step import NStepWindow

FULL = 2**20
CALLS = 300
DATA_BYTES = 2 * 16 + 8 + 4 + 4  # Two observations of four floats, action, reward and discount.
RNG = np.random.default_rng(0)
OBS = np.ones(4, np.float32)
SCHEMES: dict[str, Scheme] = {"proportional": Proportional(), "rank": Rank()}


class Buffer(NamedTuple):
    sample_and_update: Callable[[np.ndarray], None]  # Takes the batch's new errors.
    add: Callable[[], object]


def ours(scheme: Scheme, size: int) -> Buffer:
    buffer = PrioritizedReplayBuffer(size, scheme, seed=0)
    for start in range(0, size, 10_000):
        rows = min(10_000, size - start)
        obs, ones = RNG.random((rows, 4), np.float32), np.ones(rows)
        buffer.extend(obs, ones.astype(np.int64), ones, obs, ones, RNG.random(rows))

    def add() -> Scheme:
        buffer.add(OBS, 1, 1.0, OBS, 0.99)
        return buffer.scheme  # Makes it enter the new item now, as the peers do.

    return Buffer(
        lambda errors: buffer.update_priorities(buffer.sample(len(errors), 0.4).ids, errors), add
    )


def cpprb(size: int) -> Buffer:
    library = import_extra("cpprb", "bench", "this benchmark")
    fields = {"obs": {"shape": 4}, "act": {}, "rew": {}, "next_obs": {"shape": 4}, "done": {}}
    buffer = library.PrioritizedReplayBuffer(size, fields, alpha=0.6)
    obs, ones = RNG.random((size, 4), np.float32), np.ones(size)
    buffer.add(obs=obs, act=ones, rew=ones, next_obs=obs, done=ones, priorities=RNG.random(size))
    return Buffer(
        lambda errors: buffer.update_priorities(buffer.sample(len(errors), 0.4)["indexes"], errors),
        lambda: buffer.add(obs=OBS, act=1, rew=1.0, next_obs=OBS, done=0),
    )


def tianshou(size: int) -> Buffer:
    data = import_extra("tianshou.data", "bench", "this benchmark")
    obs, ones, no = RNG.random((size, 4), np.float32), np.ones(size), np.zeros(size, bool)
    buffer = data.PrioritizedReplayBuffer(size, alpha=0.6, beta=0.4)
    buffer.update(data.ReplayBuffer.from_data(obs, ones.astype(np.int64), ones, no, no, no, obs))
    buffer.update_weight(np.arange(size), RNG.random(size))
    item = data.Batch(obs=OBS, act=1, rew=1.0, terminated=False, truncated=False, obs_next=OBS)
    return Buffer(
        lambda errors: buffer.update_weight(buffer.sample(len(errors))[1], errors),
        lambda: buffer.add(item),
    )


def microseconds(
    buffers: dict[str, Buffer], batch: int | None, turns: int
) -> dict[str, list[float]]:
    """Per call, in alternating turns: a sample and update of `batch` items, or else one add."""
    times: dict[str, list[float]] = {name: [] for name in buffers}
    for _, (name, buffer) in itertools.product(range(turns), buffers.items()):
        calls = map(buffer.sample_and_update, RNG.random((2 * CALLS, batch or 0)))
        # The first half of a turn wins the caches back from the others.
        halves = timeit.repeat(calls.__next__ if batch else buffer.add, number=CALLS, repeat=2)
        times[name].append(halves[1] / CALLS * 1e6)
    return times


def against_peers(turns: int) -> str:
    buffers = {
        **{name: ours(scheme, FULL) for name, scheme in SCHEMES.items()},
        "cpprb": cpprb(FULL),
        "Tianshou": tianshou(FULL),
    }
    rows = []
    for batch in 32, 256, None:
        times = microseconds(buffers, batch, turns)
        own = np.array(times["proportional"])
        lead = np.minimum(times["cpprb"], times["Tianshou"]) / own
        medians = [f"{statistics.median(values):.1f}" for values in times.values()]
        work = f"sample and update {batch}" if batch else "add one"
        rows.append([work, *medians, spread(lead), spread(times["rank"] / own)])
    return table(["µs, 2^20 items", *buffers, "lead on the faster peer", "cost of rank"], rows)


def growth(turns: int, largest: int) -> str:
    rows = []
    for power in range(4, largest + 1):
        size, buffers, overheads = 10**power, {}, []
        for name, scheme in SCHEMES.items():
            # Loading kernels is not the buffer's memory.
            ours(scheme, 2).sample_and_update(np.ones(2))
            tracemalloc.start()
            buffers[name] = ours(scheme, size)
            overheads.append(f"{tracemalloc.get_traced_memory()[0] / size - DATA_BYTES:.0f}")
            tracemalloc.stop()
        times = microseconds(buffers, 32, turns).values()
        rows.append([f"10^{power}", *(f"{statistics.median(t):.1f}" for t in times), *overheads])
    header = [f"{name}, {unit}" for unit in ("µs", "extra bytes an item") for name in buffers]
    return table(["Items, batch 32", *header], rows)


def atari_memory(size: int) -> str:
    """Resident memory, with every frame different, stacks of 4, n = 3 and 1,000-step games."""
    process, frame = psutil.Process(), RNG.integers(256, size=(84, 84), dtype=np.uint8)
    before = process.memory_info().rss
    buffer = PrioritizedReplayBuffer(size, storage=FrameStorage())
    window = NStepWindow(3, 0.99, buffer.add)
    stamps = itertools.count()

    def new_frame() -> np.ndarray:
        frame[0, :8].view(np.int64)[0] = next(stamps)
        return frame[None]

    while buffer.added < 1.05 * size:
        obs = new_frame().repeat(4, 0)
        for _ in range(1000):
            obs, previous = np.concatenate([obs[1:], new_frame()]), obs
            window.push(previous, 0, 0.0, obs)
        window.flush(obs, terminal=True)
    used = process.memory_info().rss - before
    return f"A full Atari buffer of {size:,} transitions: {used / 1e9:.2f} GB"


@command
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--largest", type=int, default=7, help="go up to 10^this items")
    parser.add_argument("--atari", type=count, help="only fill an Atari buffer of this size")
    args = parser.parse_args()
    if args.atari:
        print(atari_memory(args.atari))
        return
    pin()
    print(machine() + "\n")
    print(against_peers(args.turns))
    print(growth(args.turns, args.largest))


if __name__ == "__main__":
    main()
