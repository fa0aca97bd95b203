"""The instances of an environment that one run opens."""

import contextlib
from collections.abc import Iterator

import gymnasium as gym

from per_dqn.envs.interface import checked_new
from per_dqn.envs.make import EnvFactory, Instance
from per_dqn.envs.workers import Workers
from per_dqn.errors import EnvError, PerDqnError

_SHARE = "If it allows only one instance, set eval.share_env=true, or eval.every=0"
_EVALUATING, _HELD_OUT = (0, 0, 0, 0), (0, 0, 0, 1)  # No training instance has so long a name.


class EnvInstances:
    """Opens each instance once, and no more than the run needs, since some simulators allow one.

    `first` is one that is open already, and `key` tells this process's instances from another's.
    """

    def __init__(
        self, factory: EnvFactory, first: gym.Env | None = None, key: Instance = ()
    ) -> None:
        self.factory, self._key = factory, key
        self.first = factory.make(instance=(*key, 0)) if first is None else first
        self._open = [self.first]
        self.trains = False
        self.workers: Workers | None = None

    def for_training(self, evaluates_apart: bool = False) -> list[gym.Env]:
        factory, settings = self.factory, self.factory.settings
        names = [(*self._key, index) for index in range(settings.num_envs)]
        self.trains = True
        if not settings.env_workers:
            return [self.first, *(self._another(factory, name) for name in names[1:])]
        if evaluates_apart:
            with blame_sharing():
                self.workers = Workers(factory, names, settings.env_workers)
        else:
            self.workers = Workers(factory, names, settings.env_workers, make_room=self.close)
        return list(self.workers.envs)

    def for_evaluation(self) -> gym.Env:
        if self.workers or not self.trains:
            return self.first
        return self._another(self.factory, _EVALUATING, _SHARE)

    def held_out(self, factory: EnvFactory) -> gym.Env:
        return self._another(factory, _HELD_OUT, "eval_env needs one of its own")

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # One that fails must not keep the others open.
            for env in self._open:
                stack.callback(env.close)
            if self.workers:
                stack.callback(self.workers.close)
            self._open, self.workers = [], None

    def _another(self, factory: EnvFactory, name: Instance, *advice: str) -> gym.Env:
        self._open.append(checked_new(factory.make(instance=name), self._open, *advice))
        return self._open[-1]


@contextlib.contextmanager
def blame_sharing() -> Iterator[None]:
    """For the first use of a second instance, whose failure may come from the first."""
    try:
        yield
    except PerDqnError:
        raise
    except Exception as error:
        raise EnvError(
            f"a second instance of the environment failed with {error!r}. {_SHARE}"
        ) from error
