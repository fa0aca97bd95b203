"""The process at the far end of `Workers`. It talks to its parent alone, over two pipes."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium as gym
import psutil


def serve() -> None:
    # The pipes are ours: what an environment prints goes to the terminal, and it reads nothing.
    orders, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # A terminal or a scheduler signals every process, and the parent needs us until it has saved.
    for name in "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK":
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    threading.Thread(target=_end_with, args=(psutil.Process(os.getppid()),), daemon=True).start()

    def reply(message: Any) -> None:
        pickle.dump(message, replies)
        replies.flush()

    envs: list[gym.Env] = []

    def make(recipe: bytes, count: int) -> None:
        envs.extend(pickle.loads(recipe).make() for _ in range(count))

    def call(slot: int, method: str, argument: Any) -> Any:
        if method == "apply":
            return argument[0](envs[slot], argument[1])
        return envs[slot].step(argument) if method == "step" else envs[slot].reset(seed=argument)

    with contextlib.suppress(EOFError, OSError):
        reply(_outcome(make, *pickle.load(orders)))
        while True:
            reply({slot: _outcome(call, slot, *what) for slot, what in pickle.load(orders).items()})
    for env in envs:
        env.close()
    sys.stdout.flush()
    os._exit(0)  # An environment's own threads must not keep us here.


def _outcome(function: Callable[..., Any], *arguments: Any) -> tuple[bytes, str | None]:
    """Pickled at once, before a later call can refill the arrays."""
    try:
        return _pickled(function(*arguments)), None
    except Exception as error:
        return cloudpickle.dumps(
            error if _can_travel(error) else _plain(error)
        ), traceback.format_exc()


def _pickled(result: Any) -> bytes:
    try:
        return cloudpickle.dumps(result)
    except Exception:  # `info` may hold a handle to the simulator.
        *outcome, info = result
        return cloudpickle.dumps((*outcome, {k: v for k, v in info.items() if _can_travel(v)}))


def _can_travel(value: Any) -> bool:
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return False
    return True


def _plain(error: Exception) -> Exception:
    return RuntimeError(f"{type(error).__name__}: {error}")


def _end_with(parent: psutil.Process) -> None:
    """Closed pipes end an idle worker. This ends one that hangs in its environment."""
    with contextlib.suppress(psutil.Error):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    time.sleep(1)  # An idle one gets to close its environments.
    os._exit(1)
