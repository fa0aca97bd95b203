"""Sequences against a tape that is written out in full."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from per_dqn.replay import Proportional
from per_dqn.replay.sequences import SequenceBuffer

LENGTH, BURN_IN = 6, 2
SCORED = LENGTH - BURN_IN - 1
GOES_ON, TERMINATES, IS_CUT = range(3)


def filled(steps, capacity):
    """Step i, from a source and with an ending, shows i and then i + 0.5."""
    buffer = SequenceBuffer(capacity, Proportional(1.0, eps=0), 0, length=LENGTH, burn_in=BURN_IN)
    endings = {}
    for item, (source, ending) in enumerate(steps):
        first, endings[source] = endings.get(source) != GOES_ON, ending
        noted = {"first": first, "source": source, "state": np.float32([item])}
        buffer.add(float(item), 0, 0.0, item + 0.5, float(ending != TERMINATES), **noted)
    return buffer


def sequences_of(steps, capacity):
    """The rows and the scored steps of each sequence that has any."""
    found = []
    for source in {source for source, _ in steps}:
        held = [i for i in range(len(steps))[-capacity:] if steps[i][0] == source]
        tape = []
        for item in held:
            tape += [item] + [item + 0.5] * (steps[item][1] == IS_CUT and item != held[-1])
        tape += [item + 0.5 for item in held[-1:]] * LENGTH
        for start in range(-LENGTH, len(tape) - LENGTH):
            window = tape[max(start + BURN_IN, 0) : max(start + LENGTH - 1, 0)]
            if scored := tuple(row for row in window if row % 1 == 0):
                found.append((tuple(tape[max(start, 0) :][:LENGTH]), scored))
    return found


def columns(values):
    return values.reshape(LENGTH, -1).T


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0, 0, 0, 1, 2])), min_size=1),
    st.integers(1, 20),
    st.booleans(),
)
def test_no_sequence_crosses_to_another_tape_or_over_the_seam(steps, capacity, resumed):
    buffer = filled(steps, capacity)
    if resumed:
        state, buffer = buffer.state_dict(), filled([(1, GOES_ON)] * 3, capacity)
        buffer.load_state_dict(state)
    batch = buffer.sample(LENGTH * 400, out=buffer.sample(LENGTH * 400))
    allowed = sequences_of(steps, capacity)
    assert set(map(tuple, columns(batch.obs))) <= {rows for rows, _ in allowed}
    assert not (batch.first | (batch.weights > 0))[batch.obs % 1 > 0].any()
    assert not columns(batch.weights)[:, -1].any()
    assert not (columns(batch.weights)[:, 0] * ~columns(batch.first)[:, 0]).any()


STEPS = [(i % 2, {9: TERMINATES, 12: IS_CUT, 17: IS_CUT}.get(i, GOES_ON)) for i in range(24)]


def prioritized():
    buffer, priorities = filled(STEPS, 24), np.random.default_rng(0).uniform(0.5, 3, 24) ** 2
    buffer.update_priorities(np.arange(24), priorities)
    return buffer, priorities / priorities.sum()


def test_a_sequence_is_as_likely_as_its_scored_steps_on_average():
    buffer, probabilities = prioritized()
    batch, draws = buffer.sample(LENGTH * 50_000, beta=0.5), 50_000
    rows, weights = columns(batch.obs), columns(batch.weights)
    sequences = sequences_of(STEPS, 24)
    chances = np.array([probabilities[list(scored)].sum() / SCORED for _, scored in sequences])
    assert chances.sum() == pytest.approx(1)
    for (shown, scored), chance in zip(sequences, chances, strict=True):
        same = (rows == shown).all(1) & ((weights > 0) == np.isin(shown, scored)).all(1)
        assert same.sum() == pytest.approx(chance * draws, abs=4 * (chance * draws) ** 0.5)
        assert weights[same].max(1) == pytest.approx((chances.min() / chance) ** 0.5, rel=1e-5)


def test_full_correction_gives_every_step_the_same_weight_in_all():
    batch = prioritized()[0].sample(LENGTH * 50_000, beta=1.0)
    totals = np.bincount(batch.ids, batch.weights)
    assert totals == pytest.approx(totals.mean(), rel=0.06)


def test_only_scored_rows_get_priorities_and_only_steps_get_states():
    buffer, before = prioritized()
    for _ in range(20):
        before, batch = buffer.probabilities(), buffer.sample(LENGTH)
        batch.state[:, 0] = -batch.obs
        scored = np.isin(np.arange(24), batch.ids[batch.weights > 0])
        buffer.update_priorities(batch.ids, np.where(batch.weights > 0, 2.0, 1e6))
        after = buffer.probabilities()
        assert after[scored] == pytest.approx(after[scored][0])
        assert after[~scored] / before[~scored] == pytest.approx((after / before)[~scored][0])
        assert after.max() < 0.2
        steps = batch.ids[batch.obs % 1 == 0]
        assert buffer.column("state", steps)[:, 0].tolist() == (-steps).tolist()
    assert abs(buffer.column("state", np.arange(24))[:, 0]).tolist() == list(range(24))
