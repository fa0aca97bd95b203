"""Acts in the environments, and hands their steps to the stages in front of the buffer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from per_dqn.agents.exploration import Explorer
from per_dqn.config import Settings
from per_dqn.envs.episodes import Episodes
from per_dqn.replay import Field, Stage


class FinishedEpisode(NamedTuple):
    step: int
    score: float
    length: int
    info: dict[str, Any]  # That of its last step.


class Source(Protocol):
    """Where the loop's experience comes from: environments here, or actors elsewhere."""

    finished: list[FinishedEpisode]  # Whoever reports them empties the list.
    lengths: set[int]  # Of all the episodes so far.
    actors: int  # Other processes that collect.
    missed_step: bool  # Whether `step` has raised, and left all as it was after the one before.
    envs: Sequence[Episodes]  # Those that this process steps.

    def step(self, step: int) -> None: ...
    def metrics(self, step: int) -> dict[str, float]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> list[str]: ...


class Collector:
    """Steps its environments in turn, and picks the actions for a whole round at once.

    `begin` hears of a round's actions beforehand, so that workers can take them side by side.
    """

    actors = 0
    missed_step = False

    def __init__(
        self,
        settings: Settings,
        envs: Sequence[Episodes],
        stages: Sequence[Stage],
        explorer: Explorer,
        fields: Sequence[Field] = (),
        begin: Callable[[Mapping[int, Any]], None] | None = None,
    ) -> None:
        self.envs, self._stages, self._explorer = envs, stages, explorer
        self._fields, self._begin = fields, begin
        self._masked, self._clip_rewards = settings.action_mask, settings.preprocess.clip_rewards
        self._cut_returns = settings.agent.kind == "dqn" and settings.agent.cut_returns
        self._waiting_actions: list[Any] = []
        self._failed_reset: BaseException | None = None
        self.finished: list[FinishedEpisode] = []
        self.lengths: set[int] = set()

    def step(self, step: int) -> None:
        envs = self.envs
        if self._failed_reset:
            self.missed_step = True
            raise self._failed_reset
        if not self._waiting_actions:
            masks = [env.mask for env in envs] if self._masked else None
            self._waiting_actions = self._explorer.act([env.obs for env in envs], step, masks)
            if self._begin:
                self._announce()
        index = len(envs) - len(self._waiting_actions)
        env, stage = envs[index], self._stages[index]
        obs, action = env.obs, self._waiting_actions[0]
        try:
            reward, terminal, over = env.step(action)
        except BaseException:
            self.missed_step = True
            raise
        del self._waiting_actions[0]
        if self._clip_rewards:
            reward = min(max(reward, -1.0), 1.0)
        if self._cut_returns and self._explorer.strayed(index):
            stage.cut(obs)  # What follows says nothing of the greedy policy.
        extras = {}
        for field in self._fields:
            extras[field.name] = field.read(env)
        if terminal or over:
            stage.finish(obs, action, reward, env.obs, terminal, **extras)
        else:
            stage.push(obs, action, reward, env.obs, **extras)
        if over:
            self.finished.append(FinishedEpisode(step, env.score, env.length, dict(env.info)))
            self.lengths.add(env.length)
            self._explorer.episode_ended(index)
            try:
                env.reset()
            except BaseException as error:  # This step is stored, so let its updates be made first.
                self._failed_reset = error

    def metrics(self, step: int) -> dict[str, float]:
        return self._explorer.metrics(step)

    def state_dict(self) -> dict[str, Any]:
        return {
            "envs": [env.state_dict() for env in self.envs],
            "windows": [stage.state_dict() for stage in self._stages],
            "explorer": self._explorer.state_dict(),
            "waiting_actions": self._waiting_actions,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns what the user should be warned of."""
        if "envs" not in state:
            return ["this run had remote actors, so new episodes start"]
        self._explorer.load_state_dict(state["explorer"])
        self._waiting_actions = waiting = list(state["waiting_actions"])
        warnings = []
        for index, (env, stage) in enumerate(zip(self.envs, self._stages, strict=True)):
            stage.load_state_dict(state["windows"][index])
            if not env.load_state_dict(state["envs"][index]):
                stage.flush(state["envs"][index]["obs"], terminal=False)
                self._explorer.episode_ended(index)
                place = index - len(self.envs) + len(waiting)
                if place >= 0 and not env.allows(waiting[place]):
                    waiting[place] = int(env.mask.argmax())
                warnings.append(
                    f"environment {index} can't be restored exactly, so it starts a new episode"
                )
        self._announce()
        return warnings

    def _announce(self) -> None:
        if self._begin:
            waiting = enumerate(self._waiting_actions, len(self.envs) - len(self._waiting_actions))
            self._begin({index: self.envs[index].decode(action) for index, action in waiting})
