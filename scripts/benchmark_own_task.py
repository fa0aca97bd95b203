"""A user's own task: a masked inventory beside MaskablePPO, the mask's cost, and workers."""

import argparse
import functools
import itertools
import tempfile
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from benchmark_apex import SlowCartPole
from benchmarking.turns import machine, table
from gymnasium import spaces

import per_dqn

SCORING_SEEDS, FITTING_SEEDS = range(10**6, 10**6 + 200), range(20)
Rule = Callable[["Warehouse", np.ndarray], int]


class Warehouse(gym.Env):
    """A year of weekly orders in pallets of ten, which come two weeks later.

    An order must fit the warehouse together with what is on its way, and the supplier's stock.
    """

    action_space = spaces.Discrete(13)
    observation_space = spaces.Box(0, 200, (4,))

    def __init__(self, strict: bool = True) -> None:
        self._strict = strict

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.stock, self.coming, self.week = 60, [30, 30], 0
        return self._look()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._strict and not self.legal[action]:
            raise ValueError(f"an order of {action} pallets is illegal")
        order = 10 * int(action) * int(self.legal[action])
        demand = int(self.np_random.poisson(30))
        sold = min(self.stock, demand)
        profit = 150 * sold - 60 * order - 400 * (order > 0) - 4 * self.stock - 30 * (demand - sold)
        self.stock += self.coming.pop(0) - sold
        self.coming.append(order)
        self.week += 1
        obs, info = self._look()
        return obs, float(profit), False, self.week == 52, info

    def action_masks(self) -> np.ndarray:
        return self.legal

    def _look(self) -> tuple[np.ndarray, dict[str, Any]]:
        supply = 10 * int(self.np_random.integers(4, 13))
        self.legal = 10 * np.arange(13) <= min(supply, 200 - self.stock - sum(self.coming))
        return np.array([self.stock, *self.coming, supply], np.float32), {"action_mask": self.legal}


def score(rule: Rule, seeds: range = SCORING_SEEDS) -> float:
    env, total = Warehouse(), 0.0
    for seed in seeds:
        obs, over = env.reset(seed=seed)[0], False
        while not over:
            obs, profit, _, over, _ = env.step(rule(env, obs))
            total += profit
    return total / len(seeds)


def order_up_to(low: int, high: int, env: Warehouse, obs: np.ndarray) -> int:
    """The (s, S) rule, which would be the best there is if unmet demand waited."""
    position = env.stock + sum(env.coming)
    return min(round((high - position) / 10), int(env.legal.sum()) - 1) if position < low else 0


def train(**settings: Any) -> Any:
    """The run's summary and its last policy."""
    with tempfile.TemporaryDirectory() as folder:
        run = per_dqn.train(run_dir=folder, quiet=True, eval={"every": 0}, **settings)
        return run.summary, per_dqn.load_policy(run, "last")


def ours(steps: int, seed: int) -> Rule:
    _, policy = train(env=Warehouse, action_mask=True, steps=steps, seed=seed)
    return lambda env, obs: policy.act(obs, mask=env.legal)


def maskable_ppo(steps: int, seed: int) -> Rule:
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    envs = VecNormalize(DummyVecEnv([Warehouse]))
    model = MaskablePPO("MlpPolicy", envs, seed=seed, device="cpu").learn(steps)

    def rule(env: Warehouse, obs: np.ndarray) -> int:
        seen = envs.normalize_obs(obs)
        return int(model.predict(seen, action_masks=env.legal, deterministic=True)[0])

    return rule


def inventory(args: argparse.Namespace) -> str:
    pairs = itertools.combinations(range(70, 200, 5), 2)
    best = max(pairs, key=lambda pair: score(functools.partial(order_up_to, *pair), FITTING_SEEDS))
    rng = np.random.default_rng(0)
    scores = {
        "random legal orders": [score(lambda env, _: rng.choice(np.flatnonzero(env.legal)))],
        f"(s, S) = {best}": [heuristic := score(functools.partial(order_up_to, *best))],
        "per-dqn": [score(ours(args.steps, seed)) for seed in args.seeds],
        "MaskablePPO": [score(maskable_ppo(args.steps, seed)) for seed in args.seeds],
    }
    rows = [
        (name, ", ".join(f"{x:,.0f}" for x in found), f"{np.mean(found) / heuristic:.1%}")
        for name, found in scores.items()
    ]
    return table(("Policy", "Profit", "Of the rule's"), rows)


def masks(args: argparse.Namespace) -> str:
    def speed(masked: bool) -> float:
        summary, _ = train(env=lambda: Warehouse(strict=False), action_mask=masked, steps=20_000)
        return summary["steps_per_second"]

    free, masked = np.median([(speed(False), speed(True)) for _ in range(5)], 0)
    row = f"{free:,.0f}", f"{masked:,.0f}", f"{masked / free:.2f}"
    return table(("Steps/s without a mask", "With one", "Ratio"), [row])


def workers(args: argparse.Namespace) -> str:
    (alone, one), (together, other) = (
        train(env=SlowCartPole, num_envs=8, env_workers=count, steps=4000) for count in (0, 8)
    )
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    equal = all(first.equal(second) for first, second in pairs)
    slow, fast = alone["steps_per_second"], together["steps_per_second"]
    row = f"{slow:,.0f}", f"{fast:,.0f}", f"{fast / slow:.1f}x", str(equal)
    return table(("Steps/s in one process", "With eight workers", "Ratio", "Equal weights"), [row])


def main() -> None:
    parts = {part.__name__: part for part in (inventory, masks, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[500, 501, 502])
    parser.add_argument("--steps", type=int, default=100_000, help="for the inventory")
    args = parser.parse_args()
    print(machine())
    for name in args.only:
        print(parts[name](args), flush=True)


if __name__ == "__main__":
    main()
