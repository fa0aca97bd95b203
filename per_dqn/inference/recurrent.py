"""A trained policy with memory, apart from its run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from per_dqn.agents.exploration import Act, Masks
from per_dqn.agents.memory import Memory, best_of
from per_dqn.envs.episodes import Episodes
from per_dqn.inference.policy import Policy
from per_dqn.networks.recurrent import RecurrentQ
from per_dqn.process_state.modes import own_torch


class RecurrentPolicy(Policy):
    """Remembers one episode, or a batch of them, from `reset` on."""

    greedy: RecurrentQ
    _memory: Memory | None = None

    def reset(self, ended: Any = None) -> None:
        if ended is None:
            self._memory = None
        elif self._memory:
            ended, count = np.atleast_1d(ended), len(self._memory.states)
            if ended.shape != (count,) or not np.isin(ended, (0, 1)).all():
                raise ValueError(f"reset takes a true or a false for each of {count} episodes")
            self._memory.states[ended.astype(bool)] = 0

    def act(self, obs: Any, mask: Any = None, *, reward: Any = None) -> Any:
        self._recall(obs, reward)
        return super().act(obs, mask)

    def q_values(self, obs: Any, mask: Any = None, *, reward: Any = None) -> np.ndarray:
        """As `act` would see them now. The episode does not move on."""
        self._recall(obs, reward)
        return super().q_values(obs, mask)

    def _learned_values(self, rows: Sequence[np.ndarray], raw: Tensor) -> Tensor:
        assert self._memory
        return torch.tensor(self._memory.see(rows), device=raw.device)

    def choose(self, rows: Sequence[np.ndarray], legal: Masks = None) -> list[Any]:
        assert self._memory
        return self._memory.take(best_of(self._memory.see(rows), legal))

    def player(self, env: Episodes) -> Act:
        return Memory(self.greedy, self._advance, 1).player(env)

    def _recall(self, obs: Any, reward: Any) -> Memory:
        """The memory of these episodes, told of their last rewards."""
        batch, memory = self._batch(obs), self._memory
        count = 1 if batch is None else len(batch)
        if memory is None or not memory.states.any():
            self._memory = Memory(self.greedy, self._advance, count)
            return self._memory
        if count != len(memory.states):
            raise ValueError(
                f"this policy remembers {len(memory.states)} episodes, but got observations of "
                f"{count}; call policy.reset() to begin others"
            )
        if reward is None:
            raise ValueError(
                "this policy has memory, so it needs the last reward: policy.act(obs, reward=r); "
                "call policy.reset() when an episode begins"
            )
        rewards = np.ravel(reward)
        if (
            len(rewards) != count
            or rewards.dtype.kind not in "biuf"
            or not (abs(rewards) <= np.finfo(np.float32).max).all()
        ):
            raise ValueError(f"reward must be a finite number for each observation, got {reward!r}")
        memory.rewards[:] = rewards
        return memory

    @own_torch()
    @torch.inference_mode()
    def _advance(self, rows: Sequence[np.ndarray], *carried: np.ndarray) -> np.ndarray:
        raw = self._unscaled(rows)
        states, rewards = (torch.from_numpy(each).to(raw.device) for each in carried)
        seen = self.greedy.scaled_reward(rewards, self.scaling)
        return self.greedy.advance(self.scaling.observations(raw), states, seen).cpu().numpy()
