"""Environments that step in other processes, and look as if they were here.

Gymnasium's asynchronous vector environment needs one process for each environment, and moves
them all at once, while a resumed run replays each episode alone. loky's pool replaces a worker
whose memory has grown, and the simulator with it, and misses the death of one whose child lives.
"""

import contextlib
import dataclasses
import functools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from per_dqn.envs import registry
from per_dqn.envs.make import EnvFactory, Instance
from per_dqn.envs.wrappers import time_limit
from per_dqn.errors import EnvError, SettingsError

_SECONDS_TO_CLOSE = 5


class WorkerTraceback(Exception):
    """Where an exception was raised, in another process."""


class Workers:
    """`make_room` is called once the factory has been copied, and before any worker starts."""

    def __init__(
        self,
        factory: EnvFactory,
        names: Sequence[Instance],
        processes: int,
        make_room: Callable[[], None] = lambda: None,
    ) -> None:
        orders = _portable(factory), registry.portable_specs()
        make_room()
        with contextlib.ExitStack() as stack:
            last = stack.enter_context(contextlib.ExitStack())
            workers = [stack.enter_context(_Worker(factory.folder)) for _ in range(processes)]
            for worker in workers:
                stack.callback(worker.dismiss)  # All of them before any is waited for.
            pids = os.getpid(), *(worker.pid for worker in workers)
            watcher = last.enter_context(_start("orphans", "watch", pids, factory.folder))
            last.callback(watcher.kill)
            for number, worker in enumerate(workers):
                worker.send((*orders, names[number::processes]))
            for worker in workers:
                _value(*worker.receive())
            self.envs = [_Remote(workers[i % processes], i // processes) for i in range(len(names))]
            self.close = stack.pop_all().close

    def begin(self, actions: Mapping[int, Any]) -> None:
        """Start these environments' steps. Each one's `step` then only collects its result."""
        calls: dict[_Worker, dict[int, Any]] = {}
        for index, action in actions.items():
            env = self.envs[index]
            calls.setdefault(env.worker, {})[env.slot] = "step", action
        for worker, own in calls.items():
            worker.begin(own)


class _Worker:
    def __init__(self, folder: str) -> None:
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(None)  # The user may have set a default.
        with theirs:
            self._process = _start_worker(theirs, folder)
        self.pid = self._process.pid
        self._orders, self._replies = self._channel.makefile("wb"), self._channel.makefile("rb")
        self._busy = False
        self._outcomes: dict[int, Any] = {}
        threading.Thread(target=self._hang_up_when_dead, daemon=True).start()

    def __enter__(self) -> "_Worker":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_CLOSE)
        if self._process.returncode != 0 and sys.platform != "win32":
            with contextlib.suppress(OSError):  # It could not end its environments' children.
                os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        for end in self._orders, self._replies, self._channel:
            with contextlib.suppress(OSError):
                end.close()

    def begin(self, calls: dict[int, Any]) -> None:
        self._settle()
        self.send(calls)
        self._busy = True

    def call(self, slot: int, method: str, argument: Any) -> Any:
        self._settle()
        if method != "step" or slot not in self._outcomes:
            self.begin({slot: (method, argument)})
            self._settle()
        return _value(*self._outcomes.pop(slot))

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # If it has died, `receive` says so.
            pickle.dump(message, self._orders)
            self._orders.flush()

    def receive(self) -> Any:
        try:
            return pickle.load(self._replies)
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            code = self._process.wait()
            raise EnvError(f"an environment's worker died, with exit status {code}") from None

    def dismiss(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def _hang_up_when_dead(self) -> None:
        """A child of the worker may hold its end of the socket open."""
        self._process.wait()
        self.dismiss()

    def _settle(self) -> None:
        if self._busy:
            self._busy = False
            self._outcomes |= self.receive()


class _Remote(gym.Env):
    def __init__(self, worker: _Worker, slot: int) -> None:
        self.worker, self.slot = worker, slot
        self.spec = self.apply_in_worker(_spec_of, None)

    @functools.cached_property
    def observation_space(self) -> gym.Space:  # type: ignore[override]
        """Asked for only after a reset, which may settle it."""
        return self.apply_in_worker(getattr, "observation_space")

    @functools.cached_property
    def action_space(self) -> gym.Space:  # type: ignore[override]
        return self.apply_in_worker(getattr, "action_space")

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.worker.call(self.slot, "reset", seed)

    def step(self, action: Any) -> Any:
        return self.worker.call(self.slot, "step", action)

    def apply_in_worker(self, function: Callable[[gym.Env, Any], Any], argument: Any) -> Any:
        return self.worker.call(self.slot, "apply", (function, argument))


def _spec_of(env: gym.Env, _: None) -> EnvSpec:
    """Just what a run reads from it."""
    spec = env.unwrapped.spec
    nondeterministic = bool(spec and spec.nondeterministic)
    return EnvSpec("Remote", nondeterministic=nondeterministic, max_episode_steps=time_limit(env))


def _start_worker(channel: socket.socket, folder: str) -> subprocess.Popen[bytes]:
    if sys.platform == "win32":
        process: Any = _start("worker", "serve", [], folder, stdin=subprocess.PIPE)
        with process.stdin:
            process.stdin.write(f"{channel.share(process.pid).hex()}\n".encode())
        return process
    handle = [channel.fileno()]
    return _start("worker", "serve", handle, folder, stdin=subprocess.DEVNULL, pass_fds=handle)


def _start(
    module: str, function: str, arguments: Sequence[int], folder: str, **options: Any
) -> subprocess.Popen[bytes]:
    """Not by `multiprocessing`, which would run the user's script again in each process."""
    code = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; "
        f"from per_dqn.envs.{module} import {function}; {function}()"
    )
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, start_new_session=True, **options)


def _value(pickled: bytes, traceback: str | None) -> Any:
    if traceback is None:
        return pickle.loads(pickled)
    raise pickle.loads(pickled) from WorkerTraceback(f"\n{traceback}")


def _portable(factory: EnvFactory) -> bytes:
    if isinstance(factory.origin, EnvSpec):
        factory = dataclasses.replace(factory, origin=registry.apart_from_main(factory.origin))
    try:
        return cloudpickle.dumps(factory)
    except (TypeError, pickle.PicklingError) as error:
        raise SettingsError(
            f"env_workers must copy the environment's callables to other processes, but {error}; "
            "create such things inside the callable"
        ) from None
