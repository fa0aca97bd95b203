"""A trained policy, apart from its run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from per_dqn.agents import architecture
from per_dqn.agents.exploration import Act, Masks
from per_dqn.envs import masks
from per_dqn.envs.episodes import Episodes
from per_dqn.envs.spaces import row_of, unbatched
from per_dqn.envs.task import Task
from per_dqn.errors import SettingsError
from per_dqn.networks.greedy import Greedy, GreedyQ, widening
from per_dqn.networks.scaling import Scaling
from per_dqn.process_state.modes import own_torch

_NEEDS_MASK = (
    "this policy learned only the values of legal actions, so it needs the environment's mask: "
    'policy.act(obs, mask=info["action_mask"]), or mask=env.action_masks()'
)


class Policy(nn.Module):
    """Greedy actions for the environment's own observations, one or a batch at a time."""

    step: int  # Of its run, at which it was taken.

    def __init__(self, greedy: Greedy, scaling: Scaling, task: Task, stacked: bool) -> None:
        super().__init__()
        self.task, self.stacked = task, stacked
        self.observation_space, self.action_space = task.observations.space, task.actions.space
        self._unpack = architecture.unpacker(task.observations)
        self.scaling, self.greedy = scaling, greedy

    def reset(self, ended: Any = None) -> None:
        """Begin all episodes anew, or those of a batch that have `ended`. Only memory minds."""

    def act(self, obs: Any, mask: Any = None, *, reward: Any = None) -> Any:
        """An action for `env.step`, or an array of them.

        `mask` is 1 for each legal action. `reward` is the last one, for a policy with memory.
        """
        batch = self._batch(obs)
        singles = [obs] if batch is None else batch
        rows = [self.task.observations.encode(each) for each in singles]
        legal = self._legal(singles, [mask] if batch is None and mask is not None else mask)
        actions = [self.task.actions.decode(action) for action in self.choose(rows, legal)]
        return actions[0] if batch is None else np.array(actions)

    def q_values(self, obs: Any, mask: Any = None, *, reward: Any = None) -> np.ndarray:
        """Each action's discounted return, in the task's units: [actions] or [batch, actions].

        With branches there is a column for each choice of each part, and an action's return is the
        mean of its choices' columns. Where advantage learning ran with masks, it needs `mask`.
        """
        if not isinstance(self.greedy, GreedyQ):
            raise SettingsError("q_values is for DQN and Rainbow; this policy is an actor")
        batch = self._batch(obs)
        singles, legal = [obs] if batch is None else batch, None
        if self.scaling.widened:
            legal = self._legal(singles, [mask] if batch is None and mask is not None else mask)
        values = self.values([self.task.observations.encode(each) for each in singles], legal)
        return values[0] if batch is None else values

    @own_torch()
    @torch.inference_mode()
    def values(self, rows: Sequence[np.ndarray], legal: Masks | np.ndarray = None) -> np.ndarray:
        """`q_values` for observations as stored."""
        raw = self._unscaled(rows)
        mask = None if legal is None else torch.from_numpy(np.array(legal)).to(raw.device)
        learned = self.narrowed(self._learned_values(rows, raw), mask)
        return self.scaling.in_users_units(learned, raw).cpu().numpy()

    def narrowed(self, values: Tensor, mask: Tensor | None) -> Tensor:
        """With the gaps that they would have without advantage learning."""
        assert isinstance(self.greedy, GreedyQ)
        return values + self.scaling.widened * widening(values, mask, self.greedy.head.branches)

    @own_torch()
    @torch.inference_mode()
    def choose(self, rows: Sequence[np.ndarray], legal: Masks = None) -> list[Any]:
        """`act` in the agent's terms: for observations as stored, its own actions."""
        inputs = self.scaling.observations(self._unscaled(rows))
        mask = () if legal is None else (torch.from_numpy(np.array(legal)).to(inputs.device),)
        return list(self.greedy(inputs, *mask).cpu().numpy())

    def player(self, env: Episodes) -> Act:
        """How it plays that environment's episodes."""
        return self.choose

    def _learned_values(self, rows: Sequence[np.ndarray], raw: Tensor) -> Tensor:
        assert isinstance(self.greedy, GreedyQ)
        return self.greedy.values(self.scaling.observations(raw))

    def _batch(self, obs: Any) -> list[Any] | None:
        batch = unbatched(self.observation_space, obs)
        return None if self.task.padded and batch and len(batch) == 1 else batch

    def _unscaled(self, rows: Sequence[np.ndarray]) -> Tensor:
        stored = torch.from_numpy(np.array(rows)).to(next(self.parameters()).device)
        raw = self._unpack(stored) if self._unpack else stored
        if not raw.isfinite().all():
            raise ValueError("the observation is not finite")
        return raw

    def _legal(self, observations: Sequence[Any], given: Any) -> Masks:
        if given is None and self.task.masked:
            if not masks.in_observations(self.observation_space):
                raise ValueError(_NEEDS_MASK)
            given = [each[masks.MASK] for each in observations]
            given = [row_of(stack, -1) for stack in given] if self.stacked else given
        if given is None:
            return None
        actions: Any = self.task.actions
        if actions.kind != "discrete":
            raise ValueError("a mask needs discrete actions")
        if len(given) != len(observations) or not all(map(_is_sequence, given)):
            raise ValueError(f"{len(observations)} observations need one mask each")
        legal = [actions.legal(each) for each in given]
        if not all(map(actions.any_legal, legal)):
            raise ValueError("the mask leaves no legal action")
        return legal


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0
