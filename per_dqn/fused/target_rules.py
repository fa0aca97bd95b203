"""The twins of the target rules. Each gives the next predictions, ready for the head's loss."""

from collections.abc import Callable, Iterator

import numpy as np

from per_dqn.agents.munchausen import Munchausen
from per_dqn.agents.target_rules import Double, TargetRule
from per_dqn.config.settings import LOWEST_BONUS
from per_dqn.fused import algebra
from per_dqn.fused.heads import FusedHead, exp, pick
from per_dqn.fused.inputs import FixedBatch
from per_dqn.fused.program import Call, Giving, call, numbers
from per_dqn.jit import recorded

Network = Callable[[np.ndarray], Giving]


def greedy(
    _rule: TargetRule, batch: FixedBatch, head: FusedHead, _online: Network, target: Network
) -> Giving:
    chances = yield from head.chances((yield from target(batch.next_x)))
    next_action = np.zeros(batch.size, np.int64)
    yield from best_legal(next_action, head, chances, batch.next_mask)
    return (yield from pick(chances, next_action))


def double(
    _rule: Double, batch: FixedBatch, head: FusedHead, online: Network, target: Network
) -> Giving:
    next_outputs = yield from target(batch.next_x)
    preferences = yield from head.chances((yield from online(batch.next_x)))
    next_action = np.zeros(batch.size, np.int64)
    yield from best_legal(next_action, head, preferences, batch.next_mask)
    nexts = yield from pick(next_outputs, next_action)
    return (yield from head.chances(nexts[None]))[0]


def munchausen(
    rule: Munchausen, batch: FixedBatch, head: FusedHead, _online: Network, target: Network
) -> Giving:
    """A head's target is linear in these chances, so they can be mixed before it is made."""
    given = numbers(tau=rule.tau, alpha=rule.alpha, lowest=LOWEST_BONUS)
    policies = []
    for x, legal in (batch.next_x, batch.next_mask), (batch.x, batch.mask):
        chances = yield from head.chances((yield from target(x)))
        values = yield from head.values(chances)
        policy, log_policy = algebra.zeros(2, *values.shape)
        yield call(_soften, policy, log_policy, values, legal, given)
        policies.append((chances, policy, log_policy))
    (chances, next_policy, next_log_policy), (_, _, log_policy) = policies
    fields = batch.reward, batch.discount, batch.action
    yield call(_add_bonus, *fields, log_policy, next_policy, next_log_policy, given)
    nexts = algebra.zeros(*chances.shape[1:])
    yield call(_mix, nexts, chances, next_policy)
    return nexts


TWINS: dict[type, Callable[..., Giving]] = {
    TargetRule: greedy,
    Double: double,
    Munchausen: munchausen,
}


def best_legal(
    best: np.ndarray, head: FusedHead, chances: np.ndarray, legal: np.ndarray
) -> Iterator[Call]:
    values = yield from head.values(chances)
    yield call(_best_legal, best, values, legal)


@recorded
def _best_legal(best: np.ndarray, values: np.ndarray, legal: np.ndarray) -> None:
    for i in range(len(best)):
        choice, highest = 0, np.float32(-np.inf)
        for action in range(len(values)):
            # Without branches, which could not be predicted.
            better = legal[i, action] & (values[action, i] > highest)
            choice += (action - choice) * better
            highest = values[action, i] if better else highest
        best[i] = choice


@recorded
def _soften(
    policy: np.ndarray,
    log_policy: np.ndarray,
    values: np.ndarray,
    legal: np.ndarray,
    given: np.void,
) -> None:
    """The softmax over the legal actions, or over all where none is."""
    tau, nothing = np.float32(given["tau"]), np.float32(-np.inf)
    for i in range(len(legal)):
        any_legal, highest, total = False, nothing, np.float32(0)
        for action in range(len(values)):
            any_legal |= legal[i, action]
        for action in range(len(values)):
            value = values[action, i] if legal[i, action] or not any_legal else nothing
            log_policy[action, i], highest = value, max(value, highest)
        for action in range(len(values)):
            log_policy[action, i] = (log_policy[action, i] - highest) / tau
            policy[action, i] = exp(log_policy[action, i])
            total += policy[action, i]
        log_total = np.log(total)
        for action in range(len(values)):
            policy[action, i] /= total
            log_policy[action, i] -= log_total


@recorded
def _add_bonus(
    reward: np.ndarray,
    discount: np.ndarray,
    action: np.ndarray,
    log_policy: np.ndarray,
    next_policy: np.ndarray,
    next_log_policy: np.ndarray,
    given: np.void,
) -> bool:
    for i in range(len(reward)):
        if not 0 <= action[i] < len(log_policy):
            return False
        entropy = 0.0
        for other in range(len(next_policy)):
            if next_log_policy[other, i] > -np.inf:
                entropy -= next_policy[other, i] * next_log_policy[other, i]
        bonus = given["alpha"] * max(given["tau"] * log_policy[action[i], i], given["lowest"])
        reward[i] += bonus + discount[i] * given["tau"] * entropy
    return True


@recorded
def _mix(nexts: np.ndarray, chances: np.ndarray, policy: np.ndarray) -> None:
    for atom in range(len(nexts)):
        for i in range(nexts.shape[1]):
            nexts[atom, i] = 0
        for action in range(len(policy)):
            for i in range(nexts.shape[1]):
                nexts[atom, i] += policy[action, i] * chances[action, atom, i]
