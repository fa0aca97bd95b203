"""One environment's endless run of episodes, in the agent's terms, restorable in mid-episode."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from per_dqn.envs.arcade import LIFE_LOST
from per_dqn.envs.spaces import Actions, Observations
from per_dqn.errors import NonFiniteError
from per_dqn.jit import kernel

_LONGEST_REPLAY = 200_000  # Steps. Past this an episode's actions are dropped, to bound memory.
_LARGEST_REWARD = 1e35  # Leaves room in a float32 for an n-step sum.


class Episodes:
    """Each episode has its own seed, and is restored by replaying its actions.

    That needs nothing from the environment but determinism, and works where pickling loses state.
    """

    def __init__(
        self, env: gym.Env, observations: Observations, actions: Actions, seed: Any
    ) -> None:
        self.env, self._encode, self._decode = env, observations.encode, actions.decode
        self._has_floats = observations.dtype.kind == "f"
        self._rng = np.random.default_rng(seed)
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        self._seed = int(self._rng.integers(2**31)) if seed is None else seed
        self._actions: list[Any] = []
        self.score, self.length = 0.0, 0
        self._observe(self.env.reset(seed=self._seed)[0])

    def step(self, action: Any) -> tuple[float, bool, bool]:
        """The reward, whether the return ends here, and whether the episode does."""
        obs, reward, terminated, truncated, info = self.env.step(self._decode(action))
        reward = float(reward)
        if not abs(reward) < _LARGEST_REWARD:
            raise NonFiniteError(f"the environment gave a non-finite or huge reward ({reward})")
        self._observe(obs)
        self.score += reward
        self.length += 1
        if self.length <= _LONGEST_REPLAY:
            self._actions.append(action)
        return reward, terminated or info.get(LIFE_LOST, False), terminated or truncated

    def state_dict(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "seed": self._seed,
            "actions": np.array(self._actions),
            "obs": self.obs,
            "score": self.score,
            "length": self.length,
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Whether the episode came back exactly. If it did not, a new one has begun."""
        self._rng.bit_generator.state = state["rng"]
        self.reset(state["seed"])
        ended = any(self.step(action)[2] for action in state["actions"])
        same_tally = (self.score, self.length) == (state["score"], state["length"])
        exact = not ended and same_tally and np.array_equal(self.obs, state["obs"])
        if not exact:
            self.reset()
        return exact

    def _observe(self, obs: Any) -> None:
        self.obs = self._encode(obs)
        if self._has_floats and not _all_finite(self.obs):
            raise NonFiniteError("the environment gave a non-finite observation")


@kernel
def _all_finite(values: np.ndarray) -> bool:
    finite = True
    for value in values.flat:
        finite &= math.isfinite(value)
    return finite
