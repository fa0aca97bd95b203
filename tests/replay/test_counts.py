import collections

import numpy as np
import pytest

from per_dqn.replay.counts import Counts

PLACES = {
    "one-hot": np.eye(40),
    "wide one-hot": np.eye(300)[::7],
    "a dial": 293 + np.arange(40)[:, None] * 1e-3,
    "a grid": np.indices((6, 6)).reshape(2, -1).T * 1e6,
    "bits": np.indices((2,) * 5).reshape(5, -1).T,
}


@pytest.mark.parametrize("name", PLACES)
def test_states_that_recur_are_counted_exactly(name):
    places, rng = PLACES[name].astype(np.float32), np.random.default_rng(0)
    visits, actions = rng.integers(len(places) - 5, size=200), rng.integers(3, size=200)
    counts, resumed = Counts(places.shape[1], 3), Counts(places.shape[1], 3)
    counts.add(places[visits[:100]], actions[:100])
    resumed.load_state_dict(counts.state_dict())
    resumed.add(places[visits[100:]], actions[100:])
    tally = collections.Counter(zip(visits, actions, strict=True))
    expected = [[tally[place, action] for action in range(3)] for place in range(len(places))]
    assert resumed.of(places).tolist() == expected


def test_noise_stops_being_new_and_hides_nothing_that_is():
    rng = np.random.default_rng(0)

    def seen(place, count):
        noise = rng.normal(size=(count, 20))
        return np.column_stack([np.full(count, place), noise]).astype(np.float32)

    counts = Counts(21, 1)
    for place in 0, 1:
        counts.add(seen(place, 5000), np.zeros(5000, np.int64))
    assert np.quantile(counts.of(seen(1, 1000)), 0.05) >= 10
    assert not counts.of(seen(2, 100)).any()
