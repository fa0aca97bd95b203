"""Environments that step in other processes, and look as if they were here.

Gymnasium's asynchronous vector environment needs one process for each environment, and moves
them all at once. A resumed run replays each episode alone, and may stop in the middle of a round.
"""

import contextlib
import dataclasses
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from per_dqn.envs.make import Recipe
from per_dqn.errors import EnvError, SettingsError

# Not `multiprocessing`, which would run the user's script again in each worker.
_START = "import sys; sys.path[:] = sys.argv[1:]; from per_dqn.envs.worker import serve; serve()"
_SECONDS_TO_CLOSE = 5


class WorkerTraceback(Exception):
    """Where an exception was raised, in another process."""


class Workers:
    def __init__(self, recipe: Recipe, envs: int, processes: int) -> None:
        orders = _portable(recipe)
        self._workers = [_Worker() for _ in range(processes)]
        self.envs = [_Remote(self._workers[i % processes], i // processes) for i in range(envs)]
        try:
            for number, worker in enumerate(self._workers):
                worker.send((orders, len(self.envs[number::processes])))
            for worker in self._workers:
                _value(*worker.receive())
        except BaseException:
            self.close()
            raise

    def begin(self, actions: Mapping[int, Any]) -> None:
        """Start these environments' steps. Each one's `step` then only collects its result."""
        calls: dict[_Worker, dict[int, Any]] = {}
        for index, action in actions.items():
            env = self.envs[index]
            calls.setdefault(env.worker, {})[env.slot] = "step", action
        for worker, own in calls.items():
            worker.begin(own)

    def close(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        for worker in self._workers:
            worker.reap()


class _Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._busy = False
        self._outcomes: dict[int, Any] = {}

    def begin(self, calls: dict[int, Any]) -> None:
        self._settle()
        self.send(calls)
        self._busy = True

    def call(self, slot: int, method: str, argument: Any) -> Any:
        self._settle()
        if slot not in self._outcomes:
            self.begin({slot: (method, argument)})
            self._settle()
        return _value(*self._outcomes.pop(slot))

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # If it has died, `receive` says so.
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> Any:
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            code = self._process.wait()
            raise EnvError(f"an environment's worker died, with exit status {code}") from None

    def dismiss(self) -> None:
        for pipe in self._process.stdin, self._process.stdout:
            with contextlib.suppress(OSError):
                pipe.close()

    def reap(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_CLOSE)
        self._process.kill()
        self._process.wait()

    def _settle(self) -> None:
        if self._busy:
            self._busy = False
            self._outcomes |= self.receive()


class _Remote(gym.Env):
    def __init__(self, worker: _Worker, slot: int) -> None:
        self.worker, self.slot = worker, slot

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.worker.call(self.slot, "reset", seed)

    def step(self, action: Any) -> Any:
        return self.worker.call(self.slot, "step", action)

    def apply_in_worker(self, function: Callable[[gym.Env, Any], Any], argument: Any) -> Any:
        return self.worker.call(self.slot, "apply", (function, argument))


def _value(pickled: bytes, traceback: str | None) -> Any:
    if traceback is None:
        return pickle.loads(pickled)
    raise pickle.loads(pickled) from WorkerTraceback(f"\n{traceback}")


def _portable(recipe: Recipe) -> bytes:
    """A worker has not run the script, or the notebook, in which the environment was defined."""
    spec = recipe.origin
    if isinstance(spec, EnvSpec) and str(spec.entry_point).startswith("__main__:"):
        creator: Any = load_env_creator(str(spec.entry_point))
        recipe = dataclasses.replace(recipe, origin=dataclasses.replace(spec, entry_point=creator))
    try:
        return cloudpickle.dumps(recipe)
    except (TypeError, pickle.PicklingError) as error:
        raise SettingsError(
            f"env_workers must copy the environment's callables to other processes, but {error}; "
            "create such things inside the callable"
        ) from None
