"""`Live`: the calls by which a running system uses, and teaches, an agent."""

import contextlib
import dataclasses
import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from per_dqn.analysis.result import Result, load_run
from per_dqn.config.settings import LIVE_ENV
from per_dqn.config.streams import Stream
from per_dqn.envs import interface, masks
from per_dqn.envs.spaces import stacked_space
from per_dqn.envs.task import Task
from per_dqn.errors import EnvError, PerDqnError, RunError, SettingsError
from per_dqn.job.api import split_arguments
from per_dqn.job.parts import check_callbacks
from per_dqn.live import journal
from per_dqn.live.actor import Actor
from per_dqn.live.learning import LiveSystem, Orders
from per_dqn.live.link import Link
from per_dqn.live.reading import Reading
from per_dqn.live.safeguard import TRIAL_STEPS
from per_dqn.run.directory import Directory
from per_dqn.run.folder import RunFolder
from per_dqn.training.console import Console

# Once the learner is this many steps behind, `observe` pauses, for longer the further behind it is.
_USUAL_LAG, _PAUSE_PER_STEP, _LONGEST_PAUSE = 200, 5e-6, 0.1
_LONGEST_WRITE = 1.0  # Seconds.


@dataclasses.dataclass(slots=True)
class _Episode:
    """A stream's open one. While `obs` is set, the step that began there awaits its outcome."""

    slot: int
    length: int = 0
    by_starting_policy: bool = False
    frames: Sequence[Any] = ()
    obs: Any = None
    mask: Any = None
    action: Any = None
    strayed: bool = False
    was_refused: bool = False  # Whether an outcome has been given, which could not be used.


class Live:
    """An agent that learns on a system which calls it. docs/live.md is its manual.

        with Live(observation_space, action_space, run_dir="plant", steps=100_000) as agent:
            action = agent.act(obs)
            agent.observe(next_obs, reward, terminated, truncated)

    Settings are those of `train`. Opening a `run_dir` again resumes it. `example` is one real
    observation, which shows what the space alone can't, such as that a number is a timestamp.
    """

    def __init__(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        *overrides: str | Iterable[str] | Mapping[str, Any],
        run_dir: str | os.PathLike[str],
        example: Any = None,
        max_streams: int = 10_000,
        config_name: str = "train",
        config_dir: str | os.PathLike[str] | None = None,
        quiet: bool = False,
        trust: bool = False,
        **settings: Any,
    ) -> None:
        if type(max_streams) is not int or max_streams < 1:
            raise SettingsError(f"max_streams must be a whole number above 0, got {max_streams!r}")
        system = LiveSystem(observation_space, action_space, example)
        interface.check_spaces(system)
        self._console, self._max_streams, self._process = Console(quiet), max_streams, os.getpid()
        # `act` takes only the second, and so never waits for the disk.
        self._writing, self._acting = threading.Lock(), threading.Lock()
        self._closing = threading.RLock()
        self._episodes: OrderedDict[Hashable, _Episode] = OrderedDict()  # The longest silent first.
        self._free_slots: list[int] = []
        self._has_dropped = self._is_closed = False
        self._turns: list[bool] = []  # What is left of a round, which was dealt for `_dealt` turns.
        self._dealt = 0
        self.run_dir = _checked(run_dir)
        # This also makes the user's classes known by name here, as `load_policy` needs them.
        _, keywords, callbacks = split_arguments(overrides, settings)
        check_callbacks(callbacks)
        if "callbacks" in settings:
            settings["callbacks"] = keywords.get("callbacks", [])
        with contextlib.ExitStack() as stack:
            stack.enter_context((folder := Directory(self.run_dir / journal.FOLDER)).locked())
            self._folder = folder
            config, listens = (config_name, config_dir), bool(callbacks)
            orders = Orders(system, str(self.run_dir), overrides, settings, config, trust, listens)
            self._link = Link(orders, self._console, callbacks)
            stack.callback(self._link.abandon)
            self._journal = journal.Writer(folder, self._open(system))
            stack.callback(self._journal.close)
            self._release = weakref.finalize(self, _release, stack.pop_all(), self._process)

    def __enter__(self) -> "Live":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def steps(self) -> int:
        """How many have been observed, over all openings of the run."""
        return self._steps

    def act(self, obs: Any, mask: Any = None, *, stream: Hashable = None) -> Any:
        """The action to take now. `mask` is 1 for each legal one."""
        with self._lock(self._acting):
            self._check_open()
            episode = self._episodes.get(stream)
            if episode and episode.obs is not None and not episode.was_refused:
                raise RunError(
                    f"act was called twice{_on(stream)}; call observe with the first action's "
                    "outcome, or forget if there is none"
                )
            goes_on = episode and episode.obs is None
            row, frames = self._reading.observation(
                obs, episode.frames if episode and goes_on else ()
            )
            legal = self._reading.mask(obs, mask)
            if not (episode and goes_on):
                episode = self._begin(stream)
            self._episodes.move_to_end(stream)
            self._choose(episode, row, legal)
            episode.obs, episode.mask, episode.frames = row, legal, frames
            return self._task.actions.decode(episode.action)

    def observe(
        self,
        next_obs: Any,
        reward: float,
        terminated: bool = False,
        truncated: bool = False,
        info: Mapping[str, Any] | None = None,
        *,
        mask: Any = None,
        action: Any = None,
        stream: Hashable = None,
    ) -> None:
        """What came of the stream's last action. `action` is the one taken, if it was another."""
        with self._lock(self._writing):
            with self._acting:
                self._check_open()
                step = self._complete(
                    stream, next_obs, reward, terminated, truncated, info, mask, action
                )
            if step is None:
                return
            try:
                self._journal.append(step)
            except BaseException:
                self.forget(stream)  # The learner must not join the steps around the gap.
                raise
            self._steps += 1
        lag = self._steps - self._link.policy["step"] - _USUAL_LAG
        if lag > 0 and not self._link.failure:
            time.sleep(min(lag * _PAUSE_PER_STEP, _LONGEST_PAUSE))

    def forget(self, stream: Hashable = None) -> None:
        """End the stream's episode as truncated, without the step that awaits its outcome."""
        with self._lock(self._acting):
            self._end(stream)

    def close(self) -> Result:
        """Learn from the steps that are left, and save. Open episodes count as truncated."""
        with self._lock(self._closing):
            was_closed, self._is_closed = self._is_closed, True
            if not was_closed:
                # A step on its way gets in first, unless this is a signal handler within it.
                if self._writing.acquire(timeout=_LONGEST_WRITE):
                    self._writing.release()
                try:
                    self._link.finish()
                finally:
                    self.run_dir = self._folder.root.resolve().parent  # It may have been moved.
                    self._release()
        return load_run(self.run_dir)

    def _open(self, system: LiveSystem) -> int:
        """Returns the number of the journal's last file."""
        settings, described, starting, last_file = self._link.await_opening()
        policy, frames = self._link.policy, settings.preprocess.frame_stack
        seen = system.observation_space
        seen = stacked_space(seen, frames) if frames > 1 else seen
        self._task = task = Task.rebuild(described).on(seen, system.action_space)
        self._reading, self._steps = Reading(settings, task, system), policy["step"]
        self._clips_rewards, self._met_unlogged = settings.preprocess.clip_rewards, False
        self._rng = np.random.default_rng(Stream.EVALUATION.seed(settings, self._steps))
        changes: list[dict[str, Any]] = [{}, starting] if starting else [{}]
        self._actors = [
            Actor(settings, task, policy | own, not own, self._steps, self._console.warn)
            for own in changes
        ]
        return last_file

    def _choose(self, episode: _Episode, row: np.ndarray, legal: np.ndarray | None) -> None:
        """Both policies see every step, so that either's memory can take over."""
        learning, policy = self._actors[0], self._link.policy
        if policy is not learning.policy:
            learning.load(policy)
            for actor in self._actors:
                actor.follow(policy["backend"])
        arguments = episode.slot, row, legal, self._steps + 1
        episode.action = learning.act(*arguments)
        episode.strayed = learning.explorer(episode.slot).strayed(0)
        if policy["turns"] is None:
            return
        starting = self._actors[1].act(*arguments)
        turns = 0 if self._link.failure else policy["turns"]  # Then nobody judges.
        if episode.length % TRIAL_STEPS == 0 or not turns:
            episode.by_starting_policy = self._next_turn(turns)
        if episode.by_starting_policy:
            _take_instead(episode, starting)

    def _next_turn(self, turns: int) -> bool:
        """Whether it is the starting policy's. A fixed order could fall in with a daily cycle."""
        if not self._turns or turns != self._dealt:
            self._turns, self._dealt = (self._rng.permutation(turns + 1) == 0).tolist(), turns
        return self._turns.pop()

    def _complete(self, stream: Hashable, *outcome: Any) -> journal.Step | None:
        episode = self._episodes.get(stream)
        if episode is None or episode.obs is None:
            dropped = ", or it was dropped (see max_streams)" * (self._has_dropped and not episode)
            raise RunError(f"no action awaits its outcome{_on(stream)}; call act first{dropped}")
        if self._reading.is_unlogged(action := outcome[-1]):
            if not self._met_unlogged:
                self._console.warn(
                    f"action={action!r} is not among those of the policy's log. Nothing is learned "
                    "from such a step, and its episode counts as truncated."
                )
            self._met_unlogged = True
            self._end(stream)
            return None
        episode.was_refused = True
        step = self._checked_step(episode, *outcome)
        reward = min(max(step.reward, -1.0), 1.0) if self._clips_rewards else step.reward
        for actor in self._actors:
            explorer = actor.explorer(episode.slot)
            explorer.overruled(0, step.action)
            if (notes := explorer.note(0, reward)) and actor is self._actors[0]:
                step.extras["notes"] = notes
        episode.obs, episode.length, episode.was_refused = None, step.length, False
        if step.over:
            self._end(stream)
        return step

    def _checked_step(self, episode: _Episode, *outcome: Any) -> journal.Step:
        next_obs, reward, terminated, truncated, info, mask, action = outcome
        reading, info = self._reading, interface.checked_info(info)
        reward, terminated = reading.reward(reward), reading.flag("terminated", terminated)
        over = reading.flag("truncated", truncated) or terminated
        try:
            row = reading.observation(next_obs, episode.frames)[0]
        except PerDqnError:
            if not terminated:
                raise
            row = episode.obs  # Nothing is bootstrapped from a terminal state.
        if mask is None and self._task.masked:
            mask = info.get(masks.MASK)
        try:
            legal = reading.mask(next_obs, mask, terminated)
        except EnvError:
            if not (over and self._task.masked):
                raise
            legal = episode.mask  # A last state may come without one.
        if action is not None:
            _take_instead(episode, reading.action(action, episode.mask))
        numbers = reading.numbers(info, over) if info else None
        return journal.Step(
            *(episode.slot, episode.length + 1, reward, terminated, over, episode.strayed),
            *(episode.by_starting_policy, episode.obs, row, episode.action, episode.mask, legal),
            {"info": numbers} if numbers else {},
        )

    def _begin(self, stream: Hashable) -> _Episode:
        self._end(stream)
        if len(self._episodes) >= self._max_streams:
            self._end(next(iter(self._episodes)))
            if not self._has_dropped:
                self._has_dropped = True
                self._console.warn(
                    f"max_streams={self._max_streams} are open, so each new one now ends the "
                    "episode that has been silent longest"
                )
        slot = self._free_slots.pop() if self._free_slots else len(self._episodes)
        episode = self._episodes[stream] = _Episode(slot)
        return episode

    def _end(self, stream: Hashable) -> None:
        if episode := self._episodes.pop(stream, None):
            self._free_slots.append(episode.slot)
            for actor in self._actors:
                actor.explorer(episode.slot).episode_ended(0)

    def _lock(self, lock: Any) -> Any:
        """In a fork it may be held for ever."""
        if os.getpid() != self._process:
            raise RunError("this Live belongs to the process that opened it, and not to its forks")
        return lock

    def _check_open(self) -> None:
        if self._is_closed:
            raise RunError("this Live is closed; open its run_dir again to go on")


def _take_instead(episode: _Episode, action: Any) -> None:
    differs = action != episode.action if type(action) is int else (action != episode.action).any()
    episode.action, episode.strayed = action, episode.strayed or differs


def _on(stream: Hashable) -> str:
    return "" if stream is None else f" on stream {stream!r}"


def _checked(run_dir: str | os.PathLike[str]) -> Path:
    if not isinstance(run_dir, str | os.PathLike) or not os.fspath(run_dir):
        raise SettingsError(f"run_dir must name a folder, got {run_dir!r}")
    folder = RunFolder(run_dir)
    if not folder.holds_run():
        folder.check_unused()
        if any(folder.root.glob(f"{journal.FOLDER}/*.steps")):
            raise SettingsError(
                f"run_dir={folder.path} holds another run's journal; name a new one"
            )
    elif folder.read_settings().env != LIVE_ENV:
        raise SettingsError(
            f"run_dir={folder.path} holds a run that is not live; name a new folder, and give "
            "this one as init_from="
        )
    return folder.root


def _release(resources: contextlib.ExitStack, process: int) -> None:
    if os.getpid() == process:
        resources.close()
