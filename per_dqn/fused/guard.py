"""Lets the kernels stand in for a learner only where they do what its own code does.

Three checks, cheapest first: the parts are exactly our classes; none of their functions has been
edited or patched; and whole updates, from one state and with the same noise, change the same things
in the same way.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from per_dqn import agents
from per_dqn.agents import DQN, Head, Learner
from per_dqn.agents.actor_critic import SAC, TD3, ActorCritic
from per_dqn.agents.adam import Adam
from per_dqn.agents.heads import Categorical
from per_dqn.agents.learner import Twin
from per_dqn.envs.observations import MixedObservations
from per_dqn.errors import NonFiniteError
from per_dqn.fused import digests, target_rules
from per_dqn.fused.actor_critic import FusedSAC, FusedTD3
from per_dqn.fused.dqn import FusedDQN
from per_dqn.fused.refusal import NotFusable
from per_dqn.networks import greedy
from per_dqn.networks.scaling import Scaling
from per_dqn.replay import Batch

__all__ = ["NotFusable", "fuse"]

_TWINS: dict[type, Any] = {DQN: FusedDQN, TD3: FusedTD3, SAC: FusedSAC}
_MODULES = agents.learner, agents.losses, agents.target_rules, greedy
_TRIAL_RATE = 0.01
_LATE = 10**6  # Target updates. By then Adam's bias correction is over.


def fuse(learner: Learner, threads: int = 1, only_if_faster: bool = False) -> None:
    """Give the learner its twin, or raise `NotFusable`."""
    if reason := _uncovered(learner) or digests.first_edit(_parts(learner)):
        raise NotFusable(reason)
    twin = _TWINS[type(learner)](learner, threads)
    if only_if_faster and not twin.is_faster:
        raise NotFusable("the faster one for so large a network on so small a batch")
    # Rounding can flip a ReLU in one trial. A real difference shows in all of them.
    if not any(_agree(learner, twin, seed) for seed in range(3)):
        raise NotFusable("trial updates differ from the torch agent's")
    learner.twin = twin


def _uncovered(learner: Learner) -> str | None:
    parts: list[tuple[Any, Any]] = [(learner, _TWINS), (learner.scaling, [Scaling])]
    parts += [(learner.policy, [greedy.GreedyQ, greedy.GreedyActor])]
    parts += [(adam, [Adam]) for adam in learner.optimizers.values()]
    if isinstance(learner, DQN):
        parts += (learner.head, [Head, Categorical]), (learner.rule, target_rules.TWINS)
    for part, known in parts:
        if type(part) not in known:
            return f"{type(part).__name__} is a class of your own, which runs on torch"
    if learner.device.type != "cpu":
        return "the fused update runs on the CPU only"
    if isinstance(learner.task.observations, MixedObservations):
        return "the fused update does not take images beside other parts"
    if learner.settings.priority != "error":
        return "the fused update does not compute the reducible loss"
    return None


def _parts(learner: Learner) -> list[Any]:
    """All that an update or an action passes through."""
    return [
        learner,
        learner.scaling,
        getattr(learner, "rule", None),
        *learner.networks.modules(),
        *learner.optimizers.values(),
        *learner._followers.values(),
        *_MODULES,
    ]


def _agree(learner: Learner, twin: Twin, seed: int) -> bool:
    tensors, saved = _tensors(learner), [tensor.clone() for tensor in _tensors(learner)]
    counts = learner.updates, [adam.count for adam in learner.optimizers.values()]
    report = learner.loss, learner.mean_value
    outcomes = []
    try:
        for runner in None, twin:
            learner.twin = runner
            _restore(tensors, saved)
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                outcomes.append(_trial(learner, np.random.default_rng(seed)))
    except NonFiniteError:
        return False
    finally:
        learner.twin, learner.updates, (learner.loss, learner.mean_value) = None, counts[0], report
        for adam, count in zip(learner.optimizers.values(), counts[1], strict=True):
            adam.count = count
        _restore(tensors, saved)
    return all(_close(*pair) for pair in zip(*outcomes, strict=True))


def _trial(learner: Learner, rng: np.random.Generator) -> list[np.ndarray]:
    """What three updates return and change: a first one, and two around a late target update."""
    tensors, period = _tensors(learner), learner.settings.target_every
    period *= learner.settings.policy_delay if isinstance(learner, TD3) else 1
    # Online and target networks must differ, or a mix-up of the two would not show.
    for weights in learner.networks.parameters():
        weights.detach().mul_(torch.from_numpy(rng.uniform(0.5, 1.5, weights.shape)))
    for tensor in learner.scaling.buffers():
        tensor.copy_(torch.from_numpy(rng.uniform(0.5, 1.5, tensor.shape)))
    for adam in learner.optimizers.values():
        for square in adam.squares:
            square.fill_(0.01)  # From 0, Adam would keep only the sign of each gradient.
    outcome = []
    for updates, size in (0, 1.0), (_LATE * period - 2, 30.0), (_LATE * period - 1, 1000.0):
        learner.updates = updates
        for adam in learner.optimizers.values():
            adam.count = updates
        batch, before = _made_up(learner, rng, size), [tensor.clone() for tensor in tensors]
        errors = learner.update(batch, _TRIAL_RATE)
        counts = [learner.updates, *(adam.count for adam in learner.optimizers.values())]
        outcome += [errors, np.array([learner.loss]), np.array([learner.mean_value])]
        outcome.append(np.array(counts) - updates)
        outcome += [(new - old).numpy() for new, old in zip(tensors, before, strict=True)]
    seen, masks = list(batch.obs[:8]), batch.extras.get("next_mask")
    outcome.append(np.array(learner.act(seen, None if masks is None else list(masks[:8]))))
    if isinstance(learner, ActorCritic):
        outcome.append(np.array(learner.explore(seen)))
    return [*outcome, torch.rand(4).numpy()]  # Both must have drawn the same amount of noise.


def _made_up(learner: Learner, rng: np.random.Generator, size: float) -> Batch:
    """Rewards of about `size`, and a third of the rows terminal."""
    observations, rows = learner.task.observations, learner.settings.batch_size
    shape = 2, rows, *observations.shape
    drawn = (
        rng.standard_normal(shape) if observations.dtype.kind == "f" else rng.random(shape) < 0.3
    )
    obs, next_obs = drawn.astype(observations.dtype)
    discount, weights, span = rng.uniform(0.1, 1, (3, rows)).astype(np.float32)
    discount[::3] = 0
    reward = (rng.standard_normal(rows) * size).astype(np.float32)
    actions, extras = learner.task.actions, {"span": span, "demo": np.arange(rows) % 2 == 0}
    action = rng.integers(actions.size, size=rows)
    if isinstance(learner, ActorCritic):
        action = rng.uniform(-1, 1, (rows, actions.size)).astype(np.float32)
    if learner.task.masked:  # Some rows have no legal action, as terminal ones do.
        extras["mask"], extras["next_mask"] = rng.random((2, rows, actions.size)) < 0.5
    batch = Batch(obs, action, reward, next_obs, discount, weights, np.arange(rows))
    return batch.with_extras(extras)


def _tensors(learner: Learner) -> list[Tensor]:
    moments = [m for adam in learner.optimizers.values() for m in (*adam.means, *adam.squares)]
    return [*learner.networks.state_dict().values(), *learner.scaling.buffers(), *moments]


def _restore(tensors: list[Tensor], saved: list[Tensor]) -> None:
    for tensor, value in zip(tensors, saved, strict=True):
        tensor.copy_(value)


def _close(expected: np.ndarray, found: np.ndarray) -> bool:
    gap, size = np.linalg.norm(found - expected), np.linalg.norm(expected)
    return bool(gap <= 2e-3 * size + 1e-6 * np.sqrt(expected.size))
