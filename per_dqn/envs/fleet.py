"""The instances of an environment that one run opens, and which of them evaluates."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym

from per_dqn.envs.make import Recipe
from per_dqn.envs.workers import Workers
from per_dqn.errors import EnvError, PerDqnError

_SHARE = "If it allows only one instance, set eval.share_env=true, or eval.every=0"


class Fleet:
    """Opens no more instances at a time than the settings need, since some simulators allow one."""

    def __init__(self, recipe: Recipe, evaluates: bool = True) -> None:
        self._recipe, settings = recipe, recipe.settings
        periodic = 0 < settings.eval.every < settings.steps
        self.evaluates_apart = evaluates and periodic and not settings.eval.share_env
        self.first = recipe.make()  # It shows the spaces.
        self._open = [self.first]
        self._evaluating: gym.Env | None = self.first
        self._training: list[gym.Env] = []
        self._workers: Workers | None = None

    def for_training(self) -> list[gym.Env]:
        settings = self._recipe.settings
        if not self.evaluates_apart:
            self._evaluating = None
        spare = [] if self._evaluating else [self.first]
        if settings.env_workers:
            if spare:
                self.close()
            self._workers = Workers(self._recipe, [(i,) for i in range(settings.num_envs)], settings.env_workers)
            self._training = list(self._workers.envs)
        else:
            self._training = spare + [
                self._another() for _ in range(settings.num_envs - len(spare))
            ]
        return self._training

    def for_evaluation(self) -> gym.Env:
        if self._training and self._recipe.settings.eval.share_env:
            return self._training[0]
        if self._evaluating is None:  # The only evaluation is the last, so training is over.
            self.close()
            self._evaluating = self._another()
        return self._evaluating

    def begin(self, actions: Mapping[int, Any]) -> None:
        assert self._workers is not None
        self._workers.begin(actions)

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()
        while self._open:
            self._open.pop().close()

    def _another(self) -> gym.Env:
        env = self._recipe.make()
        if any(env.unwrapped is other.unwrapped for other in self._open):
            advice = "num_envs needs a new one each time" if self._evaluating is None else _SHARE
            raise EnvError(
                f"env gave the same instance twice, and one would corrupt the other. {advice}"
            )
        self._open.append(env)
        return env

    @contextlib.contextmanager
    def blame_sharing(self) -> Iterator[None]:
        """For the first use of a second instance, whose failure may come from the first."""
        try:
            yield
        except PerDqnError:
            raise
        except Exception as error:
            if not self.evaluates_apart:
                raise
            raise EnvError(
                f"a second instance of the environment failed with {error!r}. {_SHARE}"
            ) from error
