"""A stored policy's score, on seeds that its run has not seen."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from per_dqn.config import Settings
from per_dqn.config.streams import Stream
from per_dqn.envs.episodes import Episodes
from per_dqn.inference.policy import Policy
from per_dqn.training.collector import FinishedEpisode
from per_dqn.training.evaluation import Watch, evaluate, step_limit
from per_dqn.training.recorder import SUCCESS, number_in, success_rate


def play(
    policy: Policy, env: gym.Env, settings: Settings, episodes: int, watch: Watch
) -> list[FinishedEpisode]:
    seeds = Stream.LATER_EVALUATION.integers(settings, episodes)
    limit = step_limit(env, settings.eval.max_steps)
    return evaluate(Episodes(env, policy.task, 0), policy.choose, seeds, limit, watch)


def with_interval(played: Sequence[FinishedEpisode]) -> str:
    returns = [episode.score for episode in played]
    rate = success_rate([number_in(episode.info, SUCCESS) for episode in played])
    success = "" if rate is None else f"; success rate {rate:.0%}"
    if len(returns) == 1:
        return f"{returns[0]:.2f} in 1 episode, which gives no interval{success}"
    resampled = np.random.default_rng(0).choice(returns, (2000, len(returns))).mean(1)
    low, high = np.quantile(resampled, [0.025, 0.975])
    return (
        f"{np.mean(returns):.2f} over {len(returns)} episodes "
        f"(95% bootstrap interval {low:.2f} to {high:.2f}){success}"
    )
