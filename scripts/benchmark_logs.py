"""Make the table of docs/logs.md: learn from logs of the suite's tasks, and score in the simulator.

A score of 0 is random play, and 1 is the task's reference policy. Every log goes through a CSV
file. Results gather in --output, so a run that is stopped goes on where it was.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from task_suite import GROUPS, TASKS
from task_suite.logs import RULES, rule_score, write_log
from task_suite.scoring import score, yardsticks

import per_dqn
from per_dqn.cli.common import command, count

Case = dict[str, Any]  # A log, and what was learned from it.

LOGS = [
    "random:200",
    "mediocre:600",
    "mixed:50",
    "fixed:100",
    "near-perfect:50",
    "near-perfect:2000",
]
_GAIN = 0.2


def ours(path: Path, name: str, seed: int, overrides: list[str]) -> Case:
    began = time.process_time()
    run = per_dqn.train(overrides, data=path, seed=seed, run_dir=path.with_name("run"), quiet=True)
    seconds, (worst, best) = time.process_time() - began, yardsticks(name)
    found = {"seconds": seconds, "scale": best - worst, "estimate": run.summary["estimate"]}
    return found | {"score": score(name, per_dqn.load_policy(run).act)}


def peers(path: Path, name: str, seed: int, updates: int) -> Case:
    from task_suite.offline_peer import train_peers

    return {peer: score(name, act) for peer, act in train_peers(path, name, seed, updates)}


def measured(args: argparse.Namespace) -> list[Case]:
    """All that the output file holds, once the wanted logs are in it."""
    lines = args.output.read_text().splitlines() if args.output.exists() else []
    cases = {(each["task"], each["log"], each["seed"]): each for each in map(json.loads, lines)}
    names = [name for each in args.tasks for name in GROUPS.get(each, [each])]
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    for seed, log, name in itertools.product(seeds, args.logs, names):
        case = cases.setdefault((name, log, seed), {"task": name, "log": log, "seed": seed})
        if "score" in case and ("peers" in case or not args.peer_updates):
            continue
        rule, episodes = log.split(":")
        with tempfile.TemporaryDirectory() as folder:
            case["rows"] = write_log(
                path := Path(folder, "log.csv"), name, rule, int(episodes), seed
            )
            if "score" not in case:
                case |= {"rule": rule_score(name, rule)} | ours(path, name, seed, args.set)
            if args.peer_updates:
                case["peers"] = peers(path, name, seed, args.peer_updates)
        with args.output.open("a") as file:
            print(json.dumps(case), file=file)
        print(_in_words(case), flush=True)
    return [case for case in cases.values() if "score" in case]


def table(cases: list[Case]) -> Iterable[str]:
    def among(test: Callable[[Case], Any]) -> list[Case]:
        return list(filter(test, cases))

    def better(some: list[Case]) -> str:
        said = sum(case["estimate"]["verdict"] == "better" for case in some)
        return f"{said} of {len(some)}"

    for kind, continuous in ("discrete", False), ("continuous", True):
        if own := [x for x in cases if "peers" in x and TASKS[x["task"]].continuous == continuous]:
            means = {peer: _mean(x["peers"][peer] for x in own) for peer in own[0]["peers"]}
            others = ", ".join(f"{peer} {mean:.2f}" for peer, mean in means.items())
            yield f"{kind}, {len(own)} logs: {_mean(x['score'] for x in own):.2f}; {others}"
    for log in dict.fromkeys(case["log"] for case in cases):
        own = [case for case in cases if case["log"] == log]
        rule, learned = (_mean(case[key] for case in own) for key in ("rule", "score"))
        yield f"{log}, {len(own)} logs: from {rule:.2f} to {learned:.2f}; better in {better(own)}"
    if own := among(lambda case: case["log"] == "mediocre:600"):
        way = _mean(_gain(case) / (1 - case["rule"]) for case in own)
        yield f"mediocre:600: {way:.0%} of the way from the rule to the reference"
    if own := among(lambda case: "perfect" in case["log"]):
        losing = sum(_gain(case) < -0.05 for case in own)
        worst = min(map(_gain, own))
        yield f"near-perfect rules: {losing} of {len(own)} lose 0.05; at worst {worst:.3f}"
    yield f"better, where it is not: {better(among(lambda case: _gain(case) <= 0))}"
    gaining = among(lambda case: _gain(case) >= _GAIN)
    covered = [case for case in gaining if (case["estimate"]["coverage"] or 0) >= 0.9]
    yield f"better, where it gains {_GAIN}: {better(gaining)}; if covered: {better(covered)}"
    judged = among(lambda case: case["estimate"]["interval"])
    inside = sum(_holds(case) for case in judged)
    yield f"the interval holds the true difference: {inside} of {len(judged)}"


def speed(updates: int) -> Iterable[str]:
    """CPU time on one thread, with d3rlpy's own network and batch."""
    from task_suite.offline_peer import updates_per_second

    for name, batch in ("Drone", 32), ("Mixer", 256):
        with tempfile.TemporaryDirectory() as folder:
            write_log(path := Path(folder, "log.csv"), name, "mediocre", 30, 0)
            same = ["network.hidden=[256,256]", f"agent.batch_size={batch}", "threads=1"]
            same += ["replay=uniform"] + ["agent.policy_delay=2"] * TASKS[name].continuous
            stamps = _Stamps()
            run: Case = {"data": path, "run_dir": path.with_name("run"), "callbacks": [stamps]}
            per_dqn.train(same, f"steps={11 * updates}", f"log.every={updates}", quiet=True, **run)
            own = 10 * updates / (stamps.times[-1] - stamps.times[0])
            peer, theirs = updates_per_second(path, name, updates)
        yield f"{name}, batch {batch}: {own:,.0f} updates/s, and {peer} {theirs:,.0f}"


def whole_command() -> Iterable[str]:
    for name, episodes in ("Admission", 500), ("Mixer", 1640):
        with tempfile.TemporaryDirectory() as folder:
            rows = write_log(Path(folder, "log.csv"), name, "mediocre", episodes, 0)
            train, before = Path(__file__).parents[1] / "train.py", _childrens_seconds()
            job = [sys.executable, str(train), "data=log.csv"]
            subprocess.run(job, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        yield f"{name}, {rows:,} rows: {_childrens_seconds() - before:.0f} s of CPU"


class _Stamps(per_dqn.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_log(self, step: int, values: Any) -> None:
        self.times.append(time.process_time())


def _childrens_seconds() -> float:
    return sum(os.times()[2:4])


def _gain(case: Case) -> float:
    return case["score"] - case["rule"]


def _holds(case: Case) -> bool:
    low, high = case["estimate"]["interval"]
    return low <= _gain(case) * case["scale"] <= high


def _mean(values: Iterable[float]) -> float:
    return statistics.fmean(values)


def _in_words(case: Case) -> str:
    found = case["estimate"]
    interval = np.divide(found["interval"] or [], case["scale"]).round(2).tolist()
    others = "".join(f", {peer} {value:.2f}" for peer, value in case.get("peers", {}).items())
    return (
        f"{case['task']} {case['log']}: from {case['rule']:.2f} to {case['score']:.2f}{others}; "
        f"{found['verdict']} {interval}"
    )


@command
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="tuning, held-out, or a name")
    parser.add_argument(
        "--logs", nargs="+", default=LOGS, metavar="RULE:EPISODES", help=", ".join(RULES)
    )
    parser.add_argument("--seeds", type=count, default=1, help="how many")
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--peer-updates", type=count, help="also train d3rlpy, for so many")
    parser.add_argument("--speed", type=count, metavar="UPDATES", help="race d3rlpy for so many")
    parser.add_argument("--whole", action="store_true", help="time the command on 100,000 rows")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides")
    parser.add_argument("--output", type=Path, default=Path("runs/logs.jsonl"))
    args = parser.parse_args()
    parts = table(measured(args)), speed(args.speed) if args.speed else ()
    for line in itertools.chain(*parts, whole_command() if args.whole else ()):
        print(line, flush=True)


if __name__ == "__main__":
    main()
