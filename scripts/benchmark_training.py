"""Training speed beside Stable-Baselines3 and Tianshou. Run it on a quiet machine."""

import argparse
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarking import workloads
from benchmarking.turns import ONE_THREAD, Contestant, Timing, machine, pin, race, spread, table
from benchmarking.workloads import ATARI, ATARI_DQN, CARTPOLE, PENDULUM, REFERENCE, per_dqn

from per_dqn.cli.common import command
from per_dqn.errors import SettingsError, import_extra

SCRIPTS = Path(__file__).resolve().parent
HEADER = "Path", "Work", "Ours", "Other", "Ratio", "Target"

Row = tuple[str, ...]


def cartpole(changes: str, turn: int, warm_up: int = 1200, pinned: bool = True) -> Contestant:
    return Contestant(partial(per_dqn, REFERENCE, changes), CARTPOLE, warm_up, turn, pinned=pinned)


def pong(changes: str, pinned: bool = True, turn: int = 40) -> Contestant:
    return Contestant(partial(per_dqn, ATARI_DQN, changes), ATARI, 160, turn, 4, pinned)


def row(path: str, work: str, ours: Timing, name: str, other: Timing, target: str = "") -> Row:
    speed, other_speed = (f"{statistics.median(t.speeds):,.0f} steps/s" for t in (ours, other))
    return path, work, speed, f"{name}: {other_speed}", spread(ours.over(other), 2), target


def reference(turns: int) -> list[Row]:
    found = race(
        {
            "fused uniform": cartpole("backend=fused replay=uniform", 5000),
            "fused": cartpole("backend=fused", 5000),
            "sb3": Contestant(partial(workloads.sb3_dqn, 64), CARTPOLE, 1200, 250),
            "torch": cartpole("backend=torch", 500),
            "torch uniform": cartpole("backend=torch replay=uniform", 500),
            "tianshou": Contestant(workloads.tianshou_per, CARTPOLE, 1200, 100),
        },
        turns,
    )
    fused, torch = found["fused"], found["torch"]
    return [
        row("fused", "reference", fused, "SB3", found["sb3"], "20"),
        row("torch", "reference", torch, "SB3", found["sb3"], "1.5"),
        row("fused", "reference", fused, "Tianshou PER", found["tianshou"]),
        row("torch", "reference", torch, "Tianshou PER", found["tianshou"]),
        row("fused", "cost of PER", fused, "uniform", found["fused uniform"], "0.77"),
        row("torch", "cost of PER", torch, "uniform", found["torch uniform"], "0.95"),
    ]


def wide(turns: int) -> list[Row]:
    sb3 = Contestant(partial(workloads.sb3_dqn, 256), CARTPOLE, 1200, 100)
    found = race(
        {"ours": cartpole("backend=fused network.hidden=[256,256]", 500), "sb3": sb3}, turns
    )
    return [row("fused", "reference, 256-256", found["ours"], "SB3", found["sb3"], "4")]


def sac(turns: int) -> list[Row]:
    rows = []
    for width, batch, turn in (64, 128, 50), (256, 256, 20):
        sizes = f"network.hidden=[{width},{width}] agent.batch_size={batch}"
        ours = Contestant(partial(per_dqn, workloads.SAC, sizes), PENDULUM, 120, turn)
        sb3 = Contestant(partial(workloads.sb3_sac, width, batch), PENDULUM, 120, turn)
        found, work = (
            race({"ours": ours, "sb3": sb3}, turns),
            f"SAC, {width}-{width}, batch {batch}",
        )
        rows.append(row("torch", work, found["ours"], "SB3", found["sb3"], "1.5"))
    return rows


def atari(turns: int) -> list[Row]:
    found = race(
        {
            "sb3": Contestant(partial(workloads.sb3_atari, "cpu"), ATARI, 160, 40, 4),
            "ours": pong("device=cpu"),
            "bfloat16": pong("device=cpu train.precision=bfloat16"),
        },
        turns,
    )
    return [
        row("torch", "Atari DQN", found["ours"], "SB3", found["sb3"], "1.5"),
        row("torch", "Atari DQN, bfloat16", found["bfloat16"], "float32", found["ours"]),
    ]


def compiled(turns: int) -> list[Row]:
    found = race({"on": pong("device=cpu train.compile=true"), "off": pong("device=cpu")}, turns)
    return [row("torch", "Atari DQN, compiled", found["on"], "eager", found["off"])]


def threads(turns: int) -> list[Row]:
    found = race({name: pong(f"device=cpu threads={name}", False) for name in ("null", "1")}, turns)
    return [row("torch", "Atari DQN, all cores free", found["null"], "threads=1", found["1"], "1")]


def scale(turns: int) -> list[Row]:
    """Both buffers are full, and every item has had time to be drawn."""
    sizes = {"small": 100_000, "large": 1_000_000}
    contestants = {
        name: cartpole(f"replay.capacity={n} train.learning_starts={n}", 5000, n + n // 20)
        for name, n in sizes.items()
    }
    found = race(contestants, turns)
    memory = found["large"].megabytes
    return [
        row("fused", "a full buffer of 1M", found["large"], "100k", found["small"], "0.8"),
        (
            "fused",
            "its memory, last turn",
            f"{memory[-1]:.0f} MB",
            f"first: {memory[0]:.0f} MB",
            "",
            "",
        ),
    ]


def cuda(turns: int) -> list[Row]:
    sb3 = Contestant(partial(workloads.sb3_atari, "cuda"), ATARI, 160, 400, 4)
    found = race({"ours": pong("device=cuda", turn=400), "sb3": sb3}, turns)
    return [row("torch", "Atari DQN on CUDA", found["ours"], "SB3", found["sb3"], "3")]


def process(repeats: int) -> list[Row]:
    train = str(SCRIPTS.parent / "train.py"), "env=CartPole-v1"
    zoo = "-c", "from benchmarking import workloads; workloads.sb3_zoo_cartpole()"
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (run_python(*train, "steps=2000", NUMBA_CACHE_DIR=cache)[0] for _ in range(2))
        ours, theirs = [run_python(*train, NUMBA_CACHE_DIR=cache)], []
        for _ in range(repeats):
            theirs.append(run_python(*zoo)[0])
            ours.append(run_python(*train, NUMBA_CACHE_DIR=cache))
    seconds = [run[0] for run in ours]
    ratios = [2 * other / (seconds[i] + seconds[i + 1]) for i, other in enumerate(theirs)]
    own, other = f"{statistics.median(seconds):.1f} s", f"RL Zoo: {statistics.median(theirs):.1f} s"
    return [
        ("process", "CartPole-v1, 50,000 steps", own, other, spread(ratios, 2), "7"),
        ("process", "its peak memory", f"{max(run[1] for run in ours):.0f} MB", "", "", "600 MB"),
        ("process", "first compilation", f"{cold - warm:.1f} s", "", "", "20 s"),
    ]


def breakdown() -> str:
    parts = "environment", "acting", "replay", "update", "logging"
    rows, floors = [], []
    for backend, steps in ("fused", "50000"), ("torch", "4000"):
        found = json.loads(run_python("-m", "benchmarking.breakdown", backend, steps)[2])
        rest = found["total"] - sum(found[part] for part in parts)
        floor = found["arithmetic"] + found["bare_env"]
        times = [*(found[part] for part in parts), rest, found["total"], floor]
        rows.append([backend, *(f"{t:.1f}" for t in times), f"{found['total'] / floor:.1f}x"])
        floors.append(
            f"Floor beside {backend}: {found['arithmetic']:.1f} µs of arithmetic at "
            f"{found['gflops']:.0f} GFLOP/s, and {found['bare_env']:.1f} µs of bare CartPole."
        )
    header = "µs per step", *parts, "rest", "total", "floor", "distance"
    return "\n".join([table(header, rows), *floors])


def run_python(*arguments: str, **variables: str) -> tuple[float, float, bytes]:
    """Seconds, peak megabytes and output of a process on one core."""
    env = os.environ | ONE_THREAD | {"PYTHONPATH": str(SCRIPTS)} | variables
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=env,
            stdout=subprocess.PIPE,
            preexec_fn=pin,
        )
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
    if status:
        raise subprocess.CalledProcessError(status, arguments)
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, output


@command
def main() -> None:
    races = {
        part.__name__: part for part in (reference, wide, sac, atari, compiled, threads, scale)
    }
    default = [*races, "process", "breakdown"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*default, "cuda"], default=default)
    parser.add_argument("--turns", type=int, default=15, help="turns for each contestant")
    parser.add_argument(
        "--repeats", type=int, default=3, help="whole runs of the RL Zoo's settings"
    )
    args = parser.parse_args()
    for module in "stable_baselines3", "tianshou", "ale_py":
        import_extra(module, "bench", "this benchmark")
    if "cuda" in args.only and not importlib.import_module("torch").cuda.is_available():
        raise SettingsError("--only cuda needs a GPU, and torch sees none")
    names = "torch", "numba", "gymnasium", "stable-baselines3", "tianshou"
    print(f"{machine()}; {', '.join(f'{n} {importlib.metadata.version(n)}' for n in names)}\n")
    rows = []
    for name in args.only:
        print(f"measuring: {name}", file=sys.stderr)
        if name != "breakdown":
            rows += (
                process(args.repeats)
                if name == "process"
                else {**races, "cuda": cuda}[name](args.turns)
            )
    print(table(HEADER, rows))
    if "breakdown" in args.only:
        print(breakdown())


if __name__ == "__main__":
    main()
