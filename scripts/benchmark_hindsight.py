"""SAC with hindsight on PointRoom, beside Stable-Baselines3's SAC with HER at equal steps."""

import argparse
import tempfile
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from benchmarking.turns import table

import per_dqn
from per_dqn.cli.common import command
from per_dqn.errors import import_extra

TASK = "per_dqn.envs.examples:PointRoom-v0"
SCORING_SEEDS = range(10**6, 10**6 + 200)
Act = Callable[[Any], Any]


def ours(steps: int, seed: int, hindsight: int) -> Act:
    with tempfile.TemporaryDirectory() as folder:
        job = f"env={TASK} steps={steps} seed={seed} hindsight={hindsight} eval.every=0"
        run = per_dqn.train(job.split(), run_dir=folder, quiet=True)
        return per_dqn.load_policy(run, "last").act


def peer(steps: int, seed: int) -> Act:
    """At its defaults, which relabel with four future goals too."""
    sb3 = import_extra("stable_baselines3", "bench", "this benchmark")
    model = sb3.SAC(
        "MultiInputPolicy", gym.make(TASK), replay_buffer_class=sb3.HerReplayBuffer, seed=seed
    ).learn(steps)
    return lambda obs: model.predict(obs, deterministic=True)[0]


def success_rate(act: Act) -> str:
    env, reached = gym.make(TASK), 0
    for seed in SCORING_SEEDS:
        obs, arrived, cut = env.reset(seed=seed)[0], False, False
        while not (arrived or cut):
            obs, _, arrived, cut, _ = env.step(act(obs))
        reached += arrived
    return f"{reached / len(SCORING_SEEDS):.1%}"


@command
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[200, 201, 202])
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()
    learners: dict[str, Callable[[int], Act]] = {
        "Stable-Baselines3": lambda seed: peer(args.steps, seed),
        "hindsight=4": lambda seed: ours(args.steps, seed, 4),
        "hindsight=0": lambda seed: ours(args.steps, seed, 0),
    }
    rows = [
        (name, ", ".join(success_rate(train(seed)) for seed in args.seeds))
        for name, train in learners.items()
    ]
    print(table(("", "Goals reached"), rows))


if __name__ == "__main__":
    main()
