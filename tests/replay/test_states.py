import itertools

import numpy as np
import pytest
from helpers import plain

from per_dqn.replay import (
    FrameStorage,
    LossAdjusted,
    Mixed,
    PrioritizedReplayBuffer,
    Proportional,
    Rank,
    Recency,
    Smoothed,
    Uniform,
)

KINDS = {
    "uniform": {"scheme": Uniform()},
    "smoothed": {"scheme": Smoothed()},
    "proportional": {"scheme": Proportional()},
    "lap": {"scheme": LossAdjusted()},
    "relative lap": {"scheme": LossAdjusted(relative=True)},
    "recency": {"scheme": Recency()},
    "recent rank": {"scheme": Mixed(Rank(), recent=0.5)},
    "rank": {"scheme": Rank()},
    "mixed rank": {"scheme": Mixed(Rank())},
    "frames": {"storage": FrameStorage()},
    "frames, other axis": {"storage": FrameStorage(axis=1)},
}


def filled(kind="proportional", count=5):
    buffer = PrioritizedReplayBuffer(8, seed=count, **KINDS[kind])
    obs = np.random.default_rng(count).random((count, 2, 2))
    buffer.extend(obs, np.arange(count), np.ones(count), obs + 1, np.ones(count), np.arange(count))
    return buffer


def refuses(buffer, state):
    before = plain(buffer.state_dict())
    with pytest.raises(ValueError, match="does not fit this buffer"):
        buffer.load_state_dict(state)
    assert plain(buffer.state_dict()) == before


def test_another_schemes_or_storages_state_is_refused_and_changes_nothing():
    for own, other in itertools.permutations(KINDS, 2):
        refuses(filled(own), filled(other, 7).state_dict())


@pytest.mark.parametrize(
    "damage",
    [
        {"draws": [0, 0]},
        {"added": 6},
        {"added": None},
        {"storage": {}},
        {"rng": {}},
        {"held_back": [{}]},
    ],
)
def test_so_is_an_inconsistent_one(damage):
    refuses(filled(), filled(count=7).state_dict() | damage)


@pytest.mark.parametrize("kind", KINDS)
def test_a_snapshot_stays_as_it_was(kind):
    buffer = filled(kind)
    snapshot, scheme = buffer.state_dict(snapshot=True), buffer.scheme
    expected = plain(buffer.sample(6))
    for _ in range(9):
        buffer.update_priorities([buffer.add(np.ones((2, 2)), 0, 0.0, np.ones((2, 2)), 1.0)], [50])
    buffer.load_state_dict(snapshot)
    assert plain(buffer.sample(6)) == expected
    assert buffer.scheme is scheme


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["obs", "action", "next_obs"])
def test_what_is_not_finite_is_not_stored(name, bad):
    for storage, earlier in itertools.product([None, FrameStorage()], [0, 2]):
        buffer = PrioritizedReplayBuffer(2, storage=storage)
        large = np.float32([[0, 1e30]])  # Finite, though its square is not.
        good = {"obs": large, "action": large, "reward": 0.0, "next_obs": large, "discount": 1.0}
        for _ in range(earlier):
            buffer.add(**good)
        before, spoiled = plain(buffer.state_dict()), good | {name: np.float32([[bad, 1]])}
        with pytest.raises(ValueError, match=f"^{name} must be finite"):
            buffer.add(**spoiled)
        with pytest.raises(ValueError, match=f"^{name} must be finite"):
            buffer.extend(**{key: [value] for key, value in spoiled.items()})
        assert plain(buffer.state_dict()) == before
