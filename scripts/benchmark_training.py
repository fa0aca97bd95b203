"""Training speed beside Stable-Baselines3, SBX and Tianshou. Run it on a quiet machine."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from operator import truediv
from pathlib import Path

from benchmarking import races, workloads
from benchmarking.races import OURS, Race
from benchmarking.turns import ONE_THREAD, machine, pin, race, spread, table

from per_dqn.cli.common import command
from per_dqn.errors import SettingsError, missing_extra

SCRIPTS = Path(__file__).resolve().parent
HEADER = "Work", "Other", "Our speed over theirs", "Their µs a step", "Ours", "Floor"
PEERS = {"SB3": "stable_baselines3", "SBX": "sbx", "Tianshou": "tianshou"}
PACKAGES = "torch", "numba", "gymnasium", "stable-baselines3", "sbx-rl", "jax", "tianshou"
_BREAKDOWNS = {
    "reference": workloads.REFERENCE,
    "env=CartPole-v1": "env=CartPole-v1",
    "Rainbow": workloads.RAINBOW,
    "SAC": f"{workloads.ACTOR_CRITIC} agent=sac network.hidden=[64,64]",
    "MinAtar": workloads.MINATAR_DQN,
}


def compare(chosen: dict[str, Race], turns: int) -> str:
    works = {name: entry.work for name, entry in chosen.items() if entry.work}
    peak, floors = json.loads(run_python("-m", "benchmarking.floors", json.dumps(works))[2])
    rows = []
    for name, entry in chosen.items():
        print(f"measuring: {name}", file=sys.stderr)
        found = race(entry.contestants, turns)
        ours, floor = found.pop(OURS), f"{floors[name]:,.0f}" if name in floors else ""
        for other, timing in found.items():
            times = (f"{1e6 / statistics.median(t.speeds):,.0f}" for t in (timing, ours))
            rows.append([entry.title, other, spread(ours.over(timing), 2), *times, floor])
    return f"{table(HEADER, rows)}The floors are for a peak of {peak / 1e9:.0f} GFLOP/s.\n"


def process(repeats: int) -> str:
    train = str(SCRIPTS.parent / "train.py"), "env=CartPole-v1"
    zoo = "-c", "from benchmarking import workloads; workloads.sb3_zoo_cartpole()"
    with tempfile.TemporaryDirectory() as cache:
        cached = {"XDG_CACHE_HOME": cache}
        cold, warm = (run_python(*train, "steps=2000", **cached)[0] for _ in range(2))
        ours, theirs = [run_python(*train, **cached)], []
        for _ in range(repeats):
            theirs.append(run_python(*zoo)[0])
            ours.append(run_python(*train, **cached))
    seconds = [run[0] for run in ours]
    ratios = [2 * other / (seconds[i] + seconds[i + 1]) for i, other in enumerate(theirs)]
    rows = [
        ("start to end", f"{statistics.median(seconds):.1f} s"),
        ("SB3 with the RL Zoo's settings", f"{statistics.median(theirs):.1f} s"),
        ("our speed over theirs", spread(ratios, 2)),
        ("a run of 2,000 steps", f"{warm:.1f} s"),
        ("the first run's compilation", f"{cold - warm:.1f} s"),
        ("peak memory", f"{max(run[1] for run in ours):.0f} MB"),
    ]
    return table(["train.py env=CartPole-v1", ""], rows)


def process_against(checkout: Path, repeats: int) -> str:
    """The default command beside another version's, in turns, with warm caches."""
    found: dict[Path, list[list[float]]] = {SCRIPTS.parent: [], checkout: []}
    for _ in range(repeats + 1):
        for root, runs in found.items():
            runs.append(json.loads(run_python("-m", "benchmarking.command", str(root))[2]))
    ours, theirs = (list(zip(*runs[1:], strict=True)) for runs in found.values())
    rows = [
        [title, spread(own, 2), spread(other, 2), spread(map(truediv, other, own), 2)]
        for title, own, other in zip(("to the first step", "training"), ours, theirs, strict=True)
    ]
    return table(["train.py env=CartPole-v1, seconds", "Ours", checkout.name, "Ratio"], rows)


def breakdown() -> str:
    rows = []
    for title, job in _BREAKDOWNS.items():
        found = json.loads(run_python("-m", "benchmarking.breakdown", job)[2])
        shares = (f"{value / found['total']:.1%}" for value in list(found.values())[:-1])
        rows.append([title, *shares, f"{found['total']:.0f} µs"])
    return table(["Share of a step", *found], rows)


def run_python(*arguments: str, **variables: str) -> tuple[float, float, bytes]:
    """Seconds, peak megabytes and output of a process on one core."""
    if sys.platform == "win32":
        raise SettingsError("this benchmark needs Linux or macOS")
    path = os.pathsep.join(map(str, (SCRIPTS, SCRIPTS.parent)))
    env = os.environ | ONE_THREAD | {"PYTHONPATH": path} | variables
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
    known = races.DEFAULT | races.ON_REQUEST
    default = [*races.DEFAULT, "process", "breakdown"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*default, *races.ON_REQUEST], default=default)
    parser.add_argument("--turns", type=int, default=15, help="turns for each contestant")
    parser.add_argument("--repeats", type=int, default=3, help="whole runs of the command")
    parser.add_argument("--against", type=Path, help="race another checkout, in place of the peers")
    args = parser.parse_args()
    chosen = {name: known[name] for name in args.only if name in known}
    if args.against:
        chosen = {
            name: races.against(race, args.against.resolve()) for name, race in chosen.items()
        }
    peers = {"SB3", *(name for entry in chosen.values() for name in entry.contestants)}
    if not all(importlib.util.find_spec(PEERS[name]) for name in peers & PEERS.keys()):
        raise missing_extra("bench", "this benchmark")
    if "cuda" in args.only and not importlib.import_module("torch").cuda.is_available():
        raise SettingsError("--only cuda needs a GPU, and torch sees none")
    installed = {each.name.replace("_", "-"): each for each in importlib.metadata.distributions()}
    versions = [f"{name} {installed[name].version}" for name in PACKAGES if name in installed]
    print(f"{machine()}; {', '.join(versions)}\n")
    if chosen:
        print(compare(chosen, args.turns), flush=True)
    if "process" in args.only:
        print(
            process_against(args.against.resolve(), args.repeats)
            if args.against
            else process(args.repeats)
        )
    if "breakdown" in args.only:
        print(breakdown())


if __name__ == "__main__":
    main()
