"""Acts in the environments, and hands n-step transitions to the buffer."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from per_dqn.agents.exploration import Explorer
from per_dqn.envs.episodes import Episodes
from per_dqn.replay.n_step import NStepWindow


class FinishedEpisode(NamedTuple):
    step: int
    score: float
    length: int


class Source(Protocol):
    """Where the loop's experience comes from: environments here, or actors elsewhere."""

    finished: list[FinishedEpisode]  # Whoever reports them empties the list.
    actors: int  # Other processes that collect.

    def step(self, step: int) -> None: ...
    def metrics(self, step: int) -> dict[str, float]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> list[str]: ...
    def close(self) -> None: ...


class Collector:
    """Steps its environments in turn, and picks the actions for a whole round at once."""

    actors = 0

    def __init__(
        self,
        envs: Sequence[Episodes],
        windows: Sequence[NStepWindow],
        explorer: Explorer,
        clip_rewards: bool,
    ) -> None:
        self._envs, self._windows = envs, windows
        self._explorer, self._clip_rewards = explorer, clip_rewards
        self._waiting_actions: list[Any] = []
        self.finished: list[FinishedEpisode] = []

    def step(self, step: int) -> None:
        if not self._waiting_actions:
            self._waiting_actions = self._explorer.act([env.obs for env in self._envs], step)
        index = len(self._envs) - len(self._waiting_actions)
        env, window = self._envs[index], self._windows[index]
        obs, action = env.obs, self._waiting_actions.pop(0)
        reward, terminal, over = env.step(action)
        if self._clip_rewards:
            reward = min(max(reward, -1.0), 1.0)
        if terminal or over:
            window.finish(obs, action, reward, env.obs, terminal)
        else:
            window.push(obs, action, reward, env.obs)
        if over:
            self.finished.append(FinishedEpisode(step, env.score, env.length))
            self._explorer.episode_ended(index)
            env.reset()

    def metrics(self, step: int) -> dict[str, float]:
        return self._explorer.metrics(step)

    def state_dict(self) -> dict[str, Any]:
        return {
            "envs": [env.state_dict() for env in self._envs],
            "windows": [window.state_dict() for window in self._windows],
            "explorer": self._explorer.state_dict(),
            "waiting_actions": self._waiting_actions,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns what the user should be warned of."""
        if "envs" not in state:
            return ["this run had remote actors, so new episodes start"]
        self._explorer.load_state_dict(state["explorer"])
        self._waiting_actions = list(state["waiting_actions"])
        warnings = []
        for index, (env, window) in enumerate(zip(self._envs, self._windows, strict=True)):
            window.load_state_dict(state["windows"][index])
            if not env.load_state_dict(state["envs"][index]):
                window.flush(state["envs"][index]["obs"], terminal=False)
                self._explorer.episode_ended(index)
                warnings.append(
                    f"environment {index} can't be restored exactly, so it starts a new episode"
                )
        return warnings

    def close(self) -> None:
        for env in self._envs:
            env.env.close()
