"""One environment's endless run of episodes, in the agent's terms, restorable in mid-episode."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from per_dqn.envs import interface, masks
from per_dqn.envs.arcade import LIFE_LOST
from per_dqn.envs.observations import VectorObservations
from per_dqn.envs.spaces import one_line, shown
from per_dqn.envs.task import Task
from per_dqn.errors import EnvError, NonFiniteError
from per_dqn.jit import kernel

_LONGEST_REPLAY = 200_000  # Steps. Past this an episode's actions are dropped, to bound memory.
_LARGEST_REWARD = 1e35  # Leaves room in a float32 for an n-step sum.
_FINITE = float(np.finfo(np.float32).max)


class Episodes:
    """Each episode has its own seed, and is restored by replaying its actions.

    That needs nothing from the environment but determinism, and works where pickling loses state.
    `obs`, `mask`, `info` and `over` describe the present state, and `raw` is `obs` as it came.
    """

    def __init__(
        self, env: gym.Env, task: Task, seed: Any, warn: Callable[[str], None] = lambda _: None
    ) -> None:
        self.env, self.task, self._warn = env, task, warn
        self._encode, self.decode = task.observations.encode, task.actions.decode
        self._range = _plausible_range(task.observations)
        self._rng = np.random.default_rng(seed)
        self.mask: Any = None
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        self.seed = int(self._rng.integers(2**31)) if seed is None else seed
        self._actions: list[Any] = []
        self.obs: Any = None  # It stays so if the environment fails to begin the episode.
        self.score, self.length, self.over = 0.0, 0, False
        try:
            result = self.env.reset(seed=self.seed)
            if not interface.is_reset_result(result):
                raise EnvError(interface.OLD_GYM)
            self._observe(*result, terminated=False)
        except (TypeError, ValueError) as error:
            interface.explain_reset(self.env, error)
            raise

    def step(self, action: Any) -> tuple[float, bool, bool]:
        """The reward, whether the return ends here, and whether the episode does."""
        try:
            obs, reward, terminated, truncated, info = self.env.step(self.decode(action))
            reward = (
                float(reward)
                if isinstance(reward, float)
                else interface.one_number("reward", reward)
            )
            if type(terminated) is not bool or type(truncated) is not bool:
                terminated = bool(interface.one_number("terminated", terminated))
                truncated = bool(interface.one_number("truncated", truncated))
            if not isinstance(info, dict):
                raise EnvError(f"the environment's info must be a dict: got {shown(info)}")
            if not abs(reward) < _LARGEST_REWARD:
                raise NonFiniteError(f"the environment gave a non-finite or huge reward ({reward})")
            self._observe(obs, info, terminated)
        except ValueError as error:
            interface.explain_step(error)
            raise
        self.score += reward
        self.length += 1
        if self.length <= _LONGEST_REPLAY:
            self._actions.append(action)
        self.over = terminated or truncated
        return reward, terminated or info.get(LIFE_LOST, False), self.over

    def state_dict(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "seed": self.seed,
            "actions": np.array(self._actions),
            "obs": self.obs,
            "score": self.score,
            "length": self.length,
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Whether the episode came back exactly. If it did not, a new one has begun."""
        self._rng.bit_generator.state = state["rng"]
        self.reset(state["seed"])
        strayed = any(not self.allows(a) or self.step(a)[2] for a in state["actions"])
        same_tally = (self.score, self.length) == (state["score"], state["length"])
        same_obs = state["obs"] is None or np.array_equal(self.obs, state["obs"])
        exact = not strayed and same_tally and same_obs
        if not exact:
            self.reset()
        return exact

    def allows(self, action: Any) -> bool:
        return self.mask is None or bool(self.mask[action])

    def _observe(self, obs: Any, info: dict[str, Any], terminated: bool) -> None:
        row = self._encode(obs)
        if self._range is not None and not _within(row, self._range):
            self._out_of_range(obs, row)
        if self.task.masked:
            self.previous_mask, self.mask = self.mask, self._legal(info.get(masks.MASK), terminated)
        self.obs, self.raw, self.info = row, obs, info

    def _legal(self, mask: Any, terminated: bool) -> np.ndarray:
        actions: Any = self.task.actions
        if terminated:  # Nothing is bootstrapped from here, so its mask may be anything.
            return np.zeros(actions.size, bool)
        if mask is None:
            raise EnvError(f"action_mask=true, but the environment has no mask in {masks.PLACES}")
        try:
            legal = actions.legal(mask)
        except ValueError as error:
            raise EnvError(str(error)) from None
        if not legal[legal.argmax()]:
            raise EnvError("the action mask leaves no legal action in a state that is not terminal")
        return legal

    def _out_of_range(self, obs: Any, row: np.ndarray) -> None:
        if not np.isfinite(row).all():
            raise NonFiniteError("the environment gave a non-finite observation")
        assert self._range is not None
        self._range[:] = [[-_FINITE], [_FINITE]]  # Once is enough.
        self._warn(
            f"after step {self.length} of an episode, an observation lies far outside its space "
            f"{one_line(self.task.observations.space)}: got {shown(obs)}; it is used as it came"
        )


def _plausible_range(observations: Any) -> np.ndarray | None:
    """The declared bounds, with their own width to spare: a little outside is ordinary."""
    if not isinstance(observations, VectorObservations) or observations.dtype.kind != "f":
        return None
    low, high = (bound.clip(-_FINITE, _FINITE) for bound in (observations.low, observations.high))
    spare = np.where(low < high, high - low, _FINITE)
    wide = (np.array([low - spare, high + spare]) - observations.centre) * observations.gain
    return wide.clip(-_FINITE, _FINITE)


@kernel
def _within(row: np.ndarray, bounds: np.ndarray) -> bool:
    inside = True
    for i in range(len(row)):
        inside &= bounds[0, i] <= row[i] <= bounds[1, i]  # Never so for a NaN.
    return inside
