import copy
from collections import Counter

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from naive_replay import SCHEMES, NaiveBuffer

from per_dqn.replay import PrioritizedReplayBuffer

ERRORS = st.sampled_from([0.0, 0.25, 1.0, -1.0, 3.0]) | st.floats(-1e6, 1e6)


def pair(name, capacity):
    scheme, twin_settings = SCHEMES[name]
    return PrioritizedReplayBuffer(capacity, scheme, seed=0), NaiveBuffer(capacity, **twin_settings)


def extend(buffer, twin, count, errors=None):
    """Each observation is its item's id."""
    obs = np.arange(twin.added, twin.added + count)
    ids = buffer.extend(obs, obs, np.zeros(count), obs + 1, np.ones(count), errors)
    assert ids.tolist() == obs.tolist()
    for _ in range(count):
        twin.add()
    if errors is not None:
        twin.update(ids.tolist(), errors)


def expected_weights(twin, ids, beta):
    size = len(twin.priorities)
    weights = (size * twin.probabilities()[ids - (twin.added - size)]) ** -beta
    weights *= twin.fading ** ((twin.added - ids) / size)
    return weights / weights.max()


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("added", [23, 100], ids=["filling", "wrapped"])
def test_frequencies_and_weights_follow_the_formula(name, added):
    buffer, twin = pair(name, capacity=37)
    extend(buffer, twin, added, np.random.default_rng(1).normal(0, 2, added))
    batches = [buffer.sample(32, beta=0.7) for _ in range(1000)]
    ids = np.concatenate([batch.ids for batch in batches])
    expected = twin.probabilities() * len(ids)
    counts = np.bincount(ids - (added - len(buffer)), minlength=len(buffer))
    assert np.all(abs(counts - expected) < 4 * np.sqrt(expected))
    for batch in batches[:20]:
        np.testing.assert_allclose(batch.weights, expected_weights(twin, batch.ids, 0.7), rtol=1e-5)


@pytest.mark.parametrize("name", SCHEMES)
def test_any_sequence_of_operations(name):
    class Machine(RuleBasedStateMachine):
        @initialize(capacity=st.sampled_from([1, 2, 7, 8, 9, 70]))
        def begin(self, capacity):
            self.buffer, self.twin = pair(name, capacity)
            self.batch, self.draws = None, Counter()

        @rule()
        def add(self):
            item = self.twin.added
            assert self.buffer.add(item, item, 0.0, item + 1, 1.0) == item
            self.twin.add()

        @rule(count=st.integers(0, 80))
        def extend(self, count):
            extend(self.buffer, self.twin, count)

        @rule(errors=st.lists(ERRORS, max_size=12))
        def extend_with_errors(self, errors):
            extend(self.buffer, self.twin, len(errors), errors)

        @precondition(lambda self: self.twin.added)
        @rule(updates=st.lists(st.tuples(st.integers(0, 90), ERRORS), max_size=20))
        def update_with_duplicates_and_late_ids(self, updates):
            ids = [self.twin.added - 1 - age % self.twin.added for age, _ in updates]
            errors = [error for _, error in updates]
            self.buffer.update_priorities(ids, errors)
            self.twin.update(ids, errors)

        @precondition(lambda self: self.twin.added)
        @rule(size=st.integers(1, 20), beta=st.floats(0, 1), refill=st.booleans())
        def sample(self, size, beta, refill):
            out = self.batch if refill else None
            self.batch = batch = self.buffer.sample(len(out.ids) if out else size, beta, out)
            self.draws.update(batch.ids.tolist())
            assert batch.obs.tolist() == batch.ids.tolist() == (batch.next_obs - 1).tolist()
            expected = expected_weights(self.twin, batch.ids, beta)
            np.testing.assert_allclose(batch.weights, expected, rtol=1e-5)

        @rule()
        def save_and_load(self):
            state = copy.deepcopy(self.buffer.state_dict())
            self.buffer = pair(name, self.twin.capacity)[0]
            self.buffer.load_state_dict(state)

        @rule()  # No invariant, since a look tells the scheme of the new items.
        def same_probabilities(self):
            if len(self.buffer):
                np.testing.assert_allclose(self.buffer.probabilities(), self.twin.probabilities())

        @invariant()
        def same_items_and_draws(self):
            expected = [self.draws[item] for item in sorted(self.twin.priorities)]
            assert self.buffer.draws().tolist() == expected

        def teardown(self):
            if hasattr(self, "buffer"):
                self.same_probabilities()

    run_state_machine_as_test(Machine, settings=settings(max_examples=15, stateful_step_count=25))


@pytest.mark.parametrize("pattern", ["random", "ties", "rising", "falling"])
def test_ranks_stay_exact_in_a_deep_tree(pattern):
    rng = np.random.default_rng(0)
    buffer, twin = pair("rank", capacity=2500)
    for turn in range(40):
        extend(buffer, twin, 100)
        ids = rng.integers(twin.added, size=1500)
        ramp = turn * 1500 + np.arange(1500.0)
        patterns = {"random": rng.random(1500), "ties": rng.integers(3, size=1500), "rising": ramp}
        errors = patterns.get(pattern, 1e6 - ramp)
        buffer.update_priorities(ids, errors)
        twin.update(ids.tolist(), errors.tolist())
        np.testing.assert_allclose(buffer.probabilities(), twin.probabilities())
        batch = buffer.sample(200, beta=1.0)
        np.testing.assert_allclose(batch.weights, expected_weights(twin, batch.ids, 1), rtol=1e-5)
