"""The buffer's own part in a draw and in an update, whatever the scheme."""

import math

import numpy as np

from per_dqn.jit import kernel, prefetch

BELOW_ONE = math.nextafter(1.0, 0.0)
BAD_ERROR, BAD_ID = -1, -2  # From `keep_live`, in place of a count.


@kernel
def stratify(points: np.ndarray) -> None:
    for i in range(len(points)):
        points[i] = min((i + points[i]) / len(points), BELOW_ONE)


@kernel
def weigh(
    slots: np.ndarray,
    probabilities: np.ndarray,
    beta: float,
    added: int,
    draws: np.ndarray,
    weights: np.ndarray,
    ids: np.ndarray,
) -> bool:
    """Fill in the weights and ids of a valid draw, and count it."""
    if len(slots) != len(ids) or len(probabilities) != len(ids):
        return False
    capacity = len(draws)
    head, rarest = added % capacity, math.inf
    for i, slot in enumerate(slots):
        if not (0 <= slot < min(added, capacity) and 0.0 < probabilities[i] < math.inf):
            return False
        prefetch(draws, slot * draws.itemsize)
        ids[i] = added - head + slot - (capacity if slot >= head else 0)
        rarest = min(rarest, probabilities[i])
    for i, probability in enumerate(probabilities):
        # (N P)^-beta over its largest value in the batch; N cancels.
        ratio = rarest / probability
        # Single precision is twice as fast, and the weights have no more than that.
        weights[i] = np.float32(ratio) ** np.float32(beta) if ratio > 1e-30 else ratio**beta
    for slot in slots:
        draws[slot] += 1
    return True


@kernel
def keep_live(
    ids: np.ndarray, errors: np.ndarray, added: int, capacity: int, slots: np.ndarray
) -> int:
    """Move the absolute errors of the live ids to the front, and return how many there are."""
    live, lap_start = 0, added - added % capacity
    for i, item in enumerate(ids):
        if not math.isfinite(errors[i]):
            return BAD_ERROR
        if not 0 <= item < added:
            return BAD_ID
        if item >= added - capacity:
            slots[live] = item - lap_start + (capacity if item < lap_start else 0)
            errors[live] = abs(errors[i])
            live += 1
    return live
