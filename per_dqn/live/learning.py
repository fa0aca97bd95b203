"""The learner's process: an ordinary run, whose source is the journal."""

import copy
import dataclasses
import functools
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import IO, Any

import cloudpickle
import gymnasium as gym
import numpy as np

from per_dqn.config import DQNSettings, Settings
from per_dqn.config.application import Location
from per_dqn.config.overrides import parse, typed_values
from per_dqn.config.settings import AUTO, ReplaySettings, flatten
from per_dqn.envs import masks
from per_dqn.envs.actions import actions_for
from per_dqn.errors import PerDqnError, RunError, SettingsError
from per_dqn.job import run as job
from per_dqn.job import warm_start
from per_dqn.job.api import split_arguments
from per_dqn.job.request import Request, requested
from per_dqn.live import journal
from per_dqn.live.monitor import LiveMonitor
from per_dqn.live.safeguard import Safeguard
from per_dqn.live.source import JournalSource
from per_dqn.run.directory import Directory
from per_dqn.run.folder import RunFolder
from per_dqn.secrets import scrub
from per_dqn.training.callbacks import Callback
from per_dqn.training.console import Console

Send = Callable[..., None]

_FOR_ENVIRONMENTS = (
    *("env", "env_factory", "env_kwargs", "wrappers", "num_envs", "env_workers", "hindsight"),
    *("eval", "resume", "run_dir", "replayable"),
)
_FROM_INIT = "network", "normalize", "preprocess"  # `init_from` may have overruled these.
_OF_A_SCHEME = {"replay", "_target_", "alpha", "beta", "beta_end", *ReplaySettings.scheme_keys}
_OF_A_TARGET = "gamma", "n_step", "advantage_learning", "remove_luck"  # A change would jolt values.
_FINE_TUNING = 0.3  # Of the usual learning rate, at which a good policy would jitter.
_STEADY_TARGET = 100  # Updates. A quicker target network makes it jitter too.
_LOCK_WAIT = 30  # Seconds, for the learner of a caller that has just been killed.
_SYNC_EVERY = 1.0  # Seconds.


@dataclasses.dataclass(frozen=True)
class Orders:
    system: "LiveSystem"
    run_dir: str
    overrides: Sequence[Any]
    settings: dict[str, Any]
    config: tuple[str, Any]  # Its name and folder.
    trust: bool
    has_callbacks: bool  # Instances, which stay in the caller's process.


class LiveSystem(gym.Env):
    """Shows a run the spaces and one observation, as an environment would. It is never stepped."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, example: Any) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.example, self.masked = example, False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        (space := copy.deepcopy(self.observation_space)).seed(0)
        info = (
            {masks.MASK: np.ones(actions_for(self.action_space).size, bool)} if self.masked else {}
        )
        return space.sample() if self.example is None else self.example, info


def serve(from_caller: IO[bytes], to_caller: IO[bytes]) -> None:
    """After its orders the caller sends one byte, to close. If it is gone, the journal has all."""
    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & vars(signal).keys():
        signal.signal(getattr(signal, name), signal.SIG_IGN)  # They are the caller's to answer.
    orders, closing = pickle.load(from_caller), threading.Event()

    def send(*message: Any) -> None:
        to_caller.write(cloudpickle.dumps(message))
        to_caller.flush()

    def work() -> None:
        try:
            _learn(pickle.loads(orders), send, closing)
            send("finished")
        except PerDqnError as error:
            send("failed", error)
        except BaseException:
            send("failed", RunError(f"the learner failed:\n{traceback.format_exc()}"))
        finally:
            os._exit(0)

    def watch(caller: int) -> None:
        """A fork of the caller keeps the pipe open after the caller's death."""
        while os.getppid() == caller:
            time.sleep(_SYNC_EVERY)
        os._exit(0)

    threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()
    threading.Thread(target=work, daemon=True).start()
    while from_caller.read(1):
        closing.set()
    os._exit(0)


def _learn(orders: Orders, send: Send, closing: threading.Event) -> None:
    console, folder = _Relay(send), Directory(os.path.join(orders.run_dir, journal.FOLDER))
    monitors: list[LiveMonitor] = []

    def make_source(settings: Settings, learner: Any, replay: Any) -> JournalSource:
        reader = journal.Reader(folder, learner.task, console.warn)
        safeguard = Safeguard(lambda *news: monitors[0].tell(*news)) if settings.init_from else None
        return JournalSource(settings, learner, replay, reader, safeguard)

    def make_monitor(*parts: Any) -> LiveMonitor:
        monitors.append(
            LiveMonitor(*parts, folder=folder, send=send, closing=closing, trust=orders.trust)
        )
        return monitors[0]

    def keep_syncing() -> None:
        while True:
            time.sleep(_SYNC_EVERY)
            journal.sync(folder)

    relay = Callback()
    hooks = [name for name in vars(Callback) if name.startswith("on_") and orders.has_callbacks]
    vars(relay).update({hook: functools.partial(send, "hook", hook) for hook in hooks})
    lines, keywords, typed = _arguments(orders)
    location = Location.of(*orders.config, trust=orders.trust)
    with folder.followed(), requested(lines, keywords, location, orders.trust) as request:
        threading.Thread(target=keep_syncing, daemon=True).start()
        settings = request.settings if request.resumes else _with_defaults(request.settings, typed)
        _check(settings)
        orders.system.masked = _has_masks(request, orders.system)
        changes = {"callbacks": [relay], "endless": True, "lock_wait": _LOCK_WAIT}
        request = dataclasses.replace(request, settings=settings, **changes)  # type: ignore[arg-type]
        job.run(request, console, make_source=make_source, make_monitor=make_monitor)


def _arguments(orders: Orders) -> tuple[list[str], dict[str, Any], set[str]]:
    """As `train` would get them, and the keys that the user has given."""
    lines, keywords, _ = split_arguments(orders.overrides, orders.settings)
    typed = flatten(typed_values(lines)) | flatten(keywords)
    for key, value in typed.items():
        if key.partition(".")[0] in _FOR_ENVIRONMENTS and (key, value) != ("eval.episodes", 0):
            raise SettingsError(f"{key} is for a run that drives an environment, and not for Live")

    def live_system() -> LiveSystem:
        return orders.system

    keywords |= split_arguments((), {"env": live_system, "eval.episodes": 0})[1]
    folder = RunFolder(orders.run_dir)
    if not folder.holds_run():
        if source := typed.get("init_from"):
            lines = [*_like(str(source), typed), *lines]
        return lines, keywords | {"run_dir": orders.run_dir}, set(typed)
    if folder.read_settings().init_from:
        keywords = {key: value for key, value in keywords.items() if key not in _FROM_INIT}
        lines = [line for line in lines if not parse(line).key_or_group.startswith(_FROM_INIT)]
    return lines, keywords | {"resume": orders.run_dir}, set(typed)


def _like(source: str, typed: dict[str, Any]) -> list[str]:
    """Overrides that make that run's values and transitions serve this one."""
    then = RunFolder(source).read_settings().agent
    found = {f"agent.{key}": getattr(then, key, AUTO) for key in _OF_A_TARGET}
    if not any(key.removeprefix("replay.") in _OF_A_SCHEME for key in typed):
        found["replay"] = "recency"  # Or old transitions would outvote a plant that has changed.
    return [f"{key}={value}" for key, value in found.items() if key not in typed and value != AUTO]


def _with_defaults(settings: Settings, typed: set[str]) -> Settings:
    agent = settings.agent
    fine_tunes = settings.init_from and "agent.lr" not in typed
    defaults: dict[str, Any] = {"lr": agent.lr * (_FINE_TUNING if fine_tunes else 1)}
    if agent.lr_end == 0:  # That would end the learning at `steps`.
        defaults["lr_end"] = defaults["lr"] / 10
    if settings.init_from and isinstance(agent, DQNSettings):
        defaults |= {"epsilon_start": 0.0, "epsilon_end": 0.0, "random_steps": 0}
        defaults["target_every"] = max(agent.target_every, _STEADY_TARGET)
    defaults = {key: value for key, value in defaults.items() if f"agent.{key}" not in typed}
    changes = {"agent": agent.model_copy(update=defaults), "replayable": False, "num_envs": 1}
    return settings.model_copy(update=changes)


def _check(settings: Settings) -> None:
    if settings.explore == "deep":
        raise SettingsError("Live has no explore=deep; use it in a simulator, and then init_from")


def _has_masks(request: Request, system: LiveSystem) -> bool:
    settings = request.settings
    if settings.action_mask != AUTO or not settings.agent.takes_masks:
        return settings.action_mask is True
    inherited = settings.init_from and warm_start.task_of(settings)
    return bool(inherited and inherited["masked"]) or masks.in_observations(
        system.observation_space
    )


class _Relay(Console):
    """The caller's process prints, since its streams may be a notebook's."""

    def __init__(self, send: Send) -> None:
        super().__init__(quiet=True)
        self._send = send

    def say(self, message: str, aside: bool = False) -> None:
        self._send("say", scrub(message), aside)

    def warn(self, message: str) -> None:
        self._send("warn", scrub(message))
