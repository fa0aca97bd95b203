"""The journal in the place of the collector."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from per_dqn.agents.learner import Learner
from per_dqn.config import Settings
from per_dqn.config.streams import Stream
from per_dqn.envs.episodes import Episodes
from per_dqn.job import parts
from per_dqn.live.journal import Reader, Step
from per_dqn.live.safeguard import Safeguard
from per_dqn.replay import PrioritizedReplayBuffer, Stage
from per_dqn.replay.sequences import EnvIndex
from per_dqn.training.collector import FinishedEpisode


@dataclasses.dataclass
class _Episode:
    """An open one, as a `Field` reads an environment."""

    episode: int
    score: float = 0.0
    length: int = 0
    run_step: int = 0
    reward: float = 0.0
    over: bool = False
    obs: Any = None
    mask: Any = None
    previous_mask: Any = None
    info: Any = None

    @property
    def seed(self) -> int:
        return self.episode


class JournalSource:
    """The loop may ask for a step only once `has_step` has said so."""

    actors = 0
    missed_step = False
    envs: Sequence[Episodes] = ()

    def __init__(
        self,
        settings: Settings,
        learner: Learner,
        replay: PrioritizedReplayBuffer,
        reader: Reader,
        safeguard: Safeguard | None,
    ) -> None:
        self._settings, self._learner, self._replay = settings, learner, replay
        self.reader, self.safeguard = reader, safeguard
        self._explorer = learner.build_explorer(settings, Stream.EXPLORATION.seed(settings))
        self._fields = parts.build_fields(settings, learner.task)
        self._stages: dict[int, Stage] = {}
        self._open: dict[int, _Episode] = {}
        self._episodes_begun = 0
        self._next: Step | None = None
        self._latest: Step | None = None
        self.position = 0, 0  # In the journal, after the steps that have been taken.
        self.finished: list[FinishedEpisode] = []
        self.lengths: set[int] = set()

    def has_step(self) -> bool:
        self._next = self._next or self.reader.read()
        return self._next is not None

    def step(self, step: int) -> None:
        made = self._latest = self._next
        assert made
        self._next, self.position = None, (self.reader.number, self.reader.offset)
        env, stage = self._episode_after(step, made), self._stage(made.slot)
        extras = {field.name: field.read(env) for field in self._fields}
        extras |= made.extras.get("notes", {})
        if self._settings.memory:
            extras[EnvIndex.name] = made.slot
        reward = made.reward
        if self._settings.preprocess.clip_rewards:
            reward = min(max(reward, -1.0), 1.0)
        if made.strayed and self._settings.agent.cuts_returns:
            stage.cut(made.obs)
        if made.over:
            stage.finish(made.obs, made.action, reward, made.next_obs, made.terminated, **extras)
            self.finished.append(FinishedEpisode(step, env.score, env.length, env.info))
            self.lengths.add(env.length if made.terminated else -env.length)
            del self._open[made.slot]
        else:
            stage.push(made.obs, made.action, reward, made.next_obs, **extras)
        if self.safeguard:
            self.safeguard.note(step, made)

    def truncate_all(self) -> None:
        for slot in list(self._open):
            self._truncate(slot)
        if self.safeguard:
            self.safeguard.drop_open_trials()

    def audit_acting(self, step: int) -> None:
        """The caller's process runs the same compiled code, and can't stop for its audits."""
        if made := self._latest:
            self._explorer.act([made.obs], step, None if made.mask is None else [made.mask])

    def metrics(self, step: int) -> dict[str, float]:
        values = self._explorer.metrics(step)
        if self.safeguard:
            values["live/starting_policy_share"] = 1 / (1 + self.safeguard.turns)
        return values

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "episodes_begun": self._episodes_begun,
            "open": [
                [slot, vars(env), self._stages[slot].state_dict()]
                for slot, env in self._open.items()
            ],
            "safeguard": self.safeguard and self.safeguard.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        self.reader.number, self.reader.offset = self.position = state["position"]
        self._episodes_begun = state["episodes_begun"]
        for slot, env, stage in state["open"]:
            self._open[slot] = _Episode(**env)
            self._stage(slot).load_state_dict(stage)
        if self.safeguard:
            self.safeguard.load_state_dict(state["safeguard"])
        return []

    def _episode_after(self, step: int, made: Step) -> _Episode:
        env = self._open.get(made.slot)
        if env is None or made.length != env.length + 1:
            self._truncate(made.slot)
            env = self._open[made.slot] = _Episode(self._episodes_begun)
            self._episodes_begun += 1
        env.score, env.length, env.run_step = env.score + made.reward, made.length, step
        env.reward, env.over, env.obs = made.reward, made.over, made.next_obs
        env.previous_mask, env.mask = made.mask, made.next_mask
        env.info = made.extras.get("info", {})
        return env

    def _truncate(self, slot: int) -> None:
        if env := self._open.pop(slot, None):
            self._stages[slot].flush(np.asarray(env.obs), terminal=False)

    def _stage(self, slot: int) -> Stage:
        if slot not in self._stages:
            built = parts.build_stages(
                self._settings, self._learner, self._replay.add, self._fields
            )
            self._stages[slot] = built[0]
        return self._stages[slot]
