"""bsuite without MNIST, by its own rules, with memory=true and explore=deep throughout.

Finished runs are kept in --results, so a sweep can be stopped and taken up again.
"""

import argparse
import importlib
import inspect
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import per_dqn
from per_dqn.cli.common import command, count
from per_dqn.errors import import_extra

# The most steps in an episode, where no setting gives them.
LENGTHS = {"bandit": 1, "catch": 9, "cartpole": 1001, "mountain": 1000, "discounting": 100}
EXPERIMENTS = [
    *(
        task + variant
        for task in ("bandit", "catch", "mountain_car", "cartpole")
        for variant in ("", "_noise", "_scale")
    ),
    *("deep_sea", "deep_sea_stochastic", "cartpole_swingup", "discounting_chain"),
    *("umbrella_length", "umbrella_distract", "memory_len", "memory_size"),
]
TAGS = "basic", "credit_assignment", "exploration", "generalization", "memory", "noise", "scale"
PUBLISHED = {  # Hafner et al., 2023, table 13, as quoted. They include MNIST.
    "DQN": (0.90, 0.59, 0.00, 0.68, 0.02, 0.51, 0.73),
    "Bootstrapped DQN": (0.89, 0.56, 0.68, 0.60, 0.02, 0.61, 0.60),
    "DreamerV3": (0.88, 0.75, 0.01, 0.70, 0.62, 0.62, 0.82),
}
# bsuite looks at a run only after these numbers of episodes.
LOGGED = {
    round(10**power * digit)
    for power in range(5)
    for digit in (1, 1.2, 1.4, 1.7, 2, 2.5, 3, 4, 5, 6, 7, 8, 9)
}

Totals = dict[str, float]


def sweep_of(experiment: str) -> Any:
    return importlib.import_module(f"bsuite.experiments.{experiment}.sweep")


class Bsuite(gym.Env):
    """An episode's last `info` holds bsuite's totals so far."""

    def __init__(self, experiment: str, setting: int, seed: int) -> None:
        load = import_extra("bsuite.bsuite", "suites", "bsuite").EXPERIMENT_NAME_TO_ENVIRONMENT
        options = dict(sweep_of(experiment).SETTINGS[setting])
        if "seed" in inspect.signature(load[experiment]).parameters:
            options["seed"] = seed
        self._env, self._episodes, self._return = load[experiment](**options), 0, 0.0
        size = int(np.prod(self._env.observation_spec().shape))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.action_space = gym.spaces.Discrete(self._env.action_spec().num_values)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._env.reset().observation.ravel().astype(np.float32), {}

    def step(self, action: int) -> Any:
        step, info = self._env.step(int(action)), {}
        self._return += step.reward
        if step.last():
            self._episodes += 1
            info = {"episode": self._episodes, "return": self._return, **self._env.bsuite_info()}
        return step.observation.ravel().astype(np.float32), step.reward, step.last(), False, info


def episode_length(experiment: str, setting: dict[str, Any]) -> int:
    if experiment.startswith("memory"):
        return setting.get("memory_length", 2) + 1
    if experiment.startswith("umbrella"):
        return setting.get("chain_length", 20)
    return setting.get("size") or LENGTHS[experiment.split("_")[0]]


def verdict(experiment: str, setting: dict[str, Any], totals: Totals) -> bool | None:
    """For an experiment that is passed or failed: which, as soon as that can no longer change."""
    episode, episodes = totals["episode"], sweep_of(experiment).NUM_EPISODES
    if experiment.startswith("deep_sea"):
        threshold, earliest = (0.8, 100) if "stochastic" in experiment else (0.9, 1)
        if episode >= 2 ** setting["size"] + 100:
            return False
        looks = episode >= earliest and episode in LOGGED
        if looks and totals["total_bad_episodes"] < threshold * episode:
            return True
        return False if totals["total_bad_episodes"] >= threshold * episodes else None
    if experiment.startswith(("memory", "umbrella")):
        allowed = episodes * (0.375 if experiment.startswith("memory") else 0.25)
        mistakes = totals["total_regret"] / 2
        if mistakes >= allowed or mistakes + episodes - episode < allowed:
            return mistakes < allowed
    return None


class Referee(per_dqn.Callback):
    def __init__(self, experiment: str, setting: dict[str, Any]) -> None:
        self._experiment, self._setting = experiment, setting
        self.totals: Totals = {}
        self._over = False

    def on_episode(self, step: int, score: float, length: int, info: Totals) -> bool:
        if not self._over:
            passed = verdict(self._experiment, self._setting, info)
            self.totals = {key: float(value) for key, value in info.items()} | {"step": step}
            self.totals |= {} if passed is None else {"passed": passed}
            last = info["episode"] >= sweep_of(self._experiment).NUM_EPISODES
            self._over = last or passed is not None
        return self._over


def run(experiment: str, index: int, seed: int, overrides: list[str]) -> dict[str, Any]:
    sweep, began = sweep_of(experiment), time.process_time()
    setting = sweep.SETTINGS[index]
    referee = Referee(experiment, setting)
    named = {"experiment": experiment, "setting": index, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        per_dqn.train(
            ["memory=true", "explore=deep", "eval.every=0", "eval.episodes=1"],
            "checkpoint.every=0",
            overrides,
            env=Bsuite,
            env_kwargs=named,
            steps=sweep.NUM_EPISODES * episode_length(experiment, setting),
            seed=seed,
            callbacks=[referee],
            run_dir=folder,
            quiet=True,
        )
    return named | referee.totals | {"seconds": round(time.process_time() - began)}


def score_of_level(experiment: str, runs: list[dict[str, Any]]) -> float:
    def mean(key: str) -> float:
        return statistics.fmean(each[key] / each["episode"] for each in runs)

    def solved(above: float) -> float:
        return statistics.fmean(each["best_episode"] > above for each in runs)

    match experiment.split("_")[0]:
        case "bandit" | "catch" as task:
            score = 1 - mean("total_regret") / (0.5 if task == "bandit" else 1.6)
        case "mountain":
            score = 1 - (-100 - mean("raw_return")) / 1000
        case "discounting":
            score = 1 - 10 * (1.1 - mean("return"))
        case "cartpole":
            best, good = (700, 100) if "swingup" in experiment else (1000, 500)
            score = (np.clip(mean("raw_return") / best, 0, 1) + solved(good)) / 2
        case _:
            score = statistics.fmean(each["passed"] for each in runs)
    return float(np.clip(score, 0, 1))


def score_of(experiment: str, runs: list[dict[str, Any]]) -> float:
    """Over levels of noise or scale, half of the scores' deviation is taken off their mean."""
    levels: dict[Any, list[dict[str, Any]]] = {}
    for each in runs:
        setting = sweep_of(experiment).SETTINGS[each["setting"]]
        keys = "noise_scale", "reward_scale", "height_threshold"
        levels.setdefault(tuple(map(setting.get, keys)), []).append(each)
    scores = [score_of_level(experiment, level) for level in levels.values()]
    spread = np.std(scores) * experiment.endswith(("_noise", "_scale"))
    return float(np.mean(scores) + max(np.mean(scores) - spread, 0)) / 2


def plot(scores: dict[str, float], sample: str, path: Path) -> None:
    figure = import_extra("matplotlib.figure", "suites", "--plot").Figure((6.4, 5), layout="tight")
    axes = figure.add_subplot(projection="polar")
    angles = np.linspace(0, 2 * np.pi, len(TAGS) + 1)
    for name, values in PUBLISHED.items():
        axes.plot(
            angles,
            [*values, values[0]],
            "--",
            label=f"{name} (published: 468 runs, 23 experiments)",
        )
    own = [scores[tag] for tag in (*TAGS, TAGS[0])]
    axes.plot(angles, own, "k", linewidth=2, label=f"per-dqn ({sample})")
    axes.set_xticks(angles[:-1], [tag.split("_")[0] for tag in TAGS])
    axes.tick_params(axis="x", pad=14)
    axes.set_ylim(0, 1)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


@command
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="EXPERIMENT[/SETTING]", help="default: all")
    parser.add_argument("--every", type=count, default=4, help="of each experiment's settings")
    parser.add_argument("--seed", type=int, default=100, help="plus each setting's number")
    parser.add_argument("--results", type=Path, default=Path("bsuite.jsonl"))
    parser.add_argument("--plot", type=Path, help="draw the radar plot here")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides")
    args = parser.parse_args()
    import_extra("bsuite", "suites", "this benchmark")
    args.results.touch()
    results = list(map(json.loads, args.results.read_text().splitlines()))
    for experiment, _, index in (name.partition("/") for name in args.runs or EXPERIMENTS):
        if experiment not in EXPERIMENTS:
            parser.error(f"{experiment} is none of {', '.join(EXPERIMENTS)}")
        settings = range(0, len(sweep_of(experiment).SETTINGS), args.every)
        for setting in [int(index)] if index else settings:
            done = [(each["experiment"], each["setting"], each["seed"]) for each in results]
            seed = args.seed + setting  # Many settings differ in nothing but their seed.
            if (experiment, setting, seed) not in done:
                results.append(run(experiment, setting, seed, args.set))
                print(line := json.dumps(results[-1]), flush=True)
                with args.results.open("a") as file:
                    print(line, file=file)

    scores = {}
    for experiment in EXPERIMENTS:
        if runs := [each for each in results if each["experiment"] == experiment]:
            scores[experiment] = score_of(experiment, runs)
            print(f"{experiment}: {scores[experiment]:.2f} ({len(runs)} runs)")
    print(f"Mean of {len(scores)} experiments: {statistics.fmean(scores.values()):.3f}")
    tagged = {tag: [scores[name] for name in scores if tag in sweep_of(name).TAGS] for tag in TAGS}
    means = {tag: statistics.fmean(values) if values else np.nan for tag, values in tagged.items()}
    print(", ".join(f"{tag} {mean:.2f}" for tag, mean in means.items()))
    if args.plot:
        plot(means, f"a sample: {len(results)} runs, {len(scores)} experiments", args.plot)


if __name__ == "__main__":
    main()
