"""What a user would want to hear about their environment before it trains."""

import re
from collections.abc import Iterator

import gymnasium as gym

from per_dqn.config import Settings
from per_dqn.envs.task import Task

_RUNNING = re.compile(r"(^|_)(rms|running|ema)($|_)")
_COUNTER = re.compile(r"_?(n|count|m2|momentum|decay|steps?|seen)")


def advisories(settings: Settings, task: Task, env: gym.Env) -> Iterator[str]:
    if settings.train.learning_starts >= settings.steps:
        yield "train.learning_starts is not below steps, so this run learns nothing"
    if settings.preprocess.scale_by_bounds and not task.observations.scaled:
        yield (
            "preprocess.scale_by_bounds=true does nothing here: the observation has no bounded "
            "number outside an image. normalize.observations needs no bounds"
        )
    while isinstance(env, gym.Wrapper):
        if _keeps_statistics(list(vars(env))):
            yield (
                f"{type(env).__name__} keeps running statistics, which are not saved with the "
                "policy or its checkpoints; leave it out, since normalize.observations and "
                "normalize.values scale for you, and are saved"
            )
        env = env.env


def _keeps_statistics(attributes: list[str]) -> bool:
    updates_a_mean = any("mean" in name for name in attributes) and any(
        map(_COUNTER.fullmatch, attributes)
    )
    return updates_a_mean or any(map(_RUNNING.search, attributes))
