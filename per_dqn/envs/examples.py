"""Two small goal environments, for trying `hindsight`: env=per_dqn.envs.examples:BitFlipping-v0."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Obs = dict[str, np.ndarray]


class _GoalTask(gym.Env):
    """Each step costs 1 until the state is the goal, which ends the episode."""

    state: np.ndarray
    goal: np.ndarray

    def __init__(self, states: spaces.Space, actions: spaces.Space, limit: int) -> None:
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict(dict.fromkeys(keys, states))
        self.action_space, self._limit = actions, limit

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Obs, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.goal = self.draw()
        while self.reached(self.state, self.goal):
            self.goal = self.draw()
        self._time = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Obs, float, bool, bool, dict[str, Any]]:
        self.state, self._time = self.move(action), self._time + 1
        success = bool(self.reached(self.state, self.goal))
        cut = not success and self._time >= self._limit
        return self._observe(), success - 1.0, success, cut, {"is_success": success}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.reached(achieved_goal, desired_goal) - 1.0

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.reached(achieved_goal, desired_goal)

    def draw(self) -> np.ndarray:
        raise NotImplementedError

    def move(self, action: Any) -> np.ndarray:
        raise NotImplementedError

    def reached(self, achieved: np.ndarray, desired: np.ndarray) -> Any:
        raise NotImplementedError

    def _observe(self) -> Obs:
        parts = {"observation": self.state, "achieved_goal": self.state, "desired_goal": self.goal}
        return {key: part.copy() for key, part in parts.items()}


class BitFlipping(_GoalTask):
    """Flip one bit a step, to match a random pattern within as many steps as there are bits."""

    def __init__(self, bits: int = 14) -> None:
        super().__init__(spaces.MultiBinary(bits), spaces.Discrete(bits), limit=bits)
        self._bits = np.arange(bits)

    def draw(self) -> np.ndarray:
        return self.np_random.integers(2, size=len(self._bits), dtype=np.int8)

    def move(self, action: Any) -> np.ndarray:
        return self.state ^ (self._bits == action)

    def reached(self, achieved: np.ndarray, desired: np.ndarray) -> Any:
        return (achieved == desired).all(-1)


class PointRoom(_GoalTask):
    """Steer a point to a small spot in a square room, which a wall divides but for a gap."""

    def __init__(self) -> None:
        super().__init__(spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (2,)), limit=50)

    def draw(self) -> np.ndarray:
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def move(self, action: Any) -> np.ndarray:
        moved = (self.state + 0.15 * np.asarray(action, np.float32)).clip(-1, 1)
        if (moved[0] < 0) != (self.state[0] < 0) and moved[1] < 0.3:
            moved[0] = self.state[0]
        return moved

    def reached(self, achieved: np.ndarray, desired: np.ndarray) -> Any:
        return ((achieved - desired) ** 2).sum(-1) < 0.07**2


gym.register("BitFlipping-v0", f"{__name__}:BitFlipping")
gym.register("PointRoom-v0", f"{__name__}:PointRoom")
