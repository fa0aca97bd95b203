import numpy as np
import pytest

from per_dqn.replay import PrioritizedReplayBuffer, Proportional, Smoothed
from per_dqn.replay.sequences import SequenceBuffer


def filled(count, scheme):
    buffer, zeros = PrioritizedReplayBuffer(count, scheme, seed=0), np.zeros(count)
    buffer.extend(zeros, zeros, zeros, zeros, zeros)
    return buffer


def test_priorities_worked_by_hand():
    buffer = filled(3, Smoothed(eps=0))
    buffer.update_priorities([0, 1], [1, -7])  # The mean is 4, so p is 0.5 and 2.
    masses = np.array([0.6 * 2 + 0.4 * 0.5, 2, 2])
    assert buffer.probabilities() == pytest.approx(masses / masses.sum())


@pytest.mark.parametrize(("scheme", "starves"), [(Proportional(1.0), True), (Smoothed(), False)])
def test_items_from_before_the_first_reward_are_still_drawn_after_it(scheme, starves):
    buffer = filled(200, scheme)
    for ids, error in (np.arange(200), 1e-3), (np.arange(100, 200), 10.0):
        for _ in range(100):
            buffer.update_priorities(ids, np.full(len(ids), error))
    assert (buffer.probabilities()[:100].sum() < 0.3) == starves


def test_weighted_draws_average_as_the_ages_alone_say():
    """Whatever the errors, so that a rare large loss counts for what it is."""
    buffer, rng = filled(64, Smoothed()), np.random.default_rng(0)
    buffer.update_priorities(np.arange(64), rng.lognormal(0, 2, 64))
    batch = buffer.sample(100_000, beta=1.0)
    totals, wanted = np.bincount(batch.ids, batch.weights), 16 ** (np.arange(64) / 64)
    assert totals / totals.sum() == pytest.approx(wanted / wanted.sum(), rel=0.01)


def test_alpha_0_is_uniform_replay():
    buffer = filled(4, Smoothed(alpha=0))
    buffer.update_priorities([0, 1], [1, 100])
    assert buffer.probabilities().tolist() == [0.25] * 4
    assert buffer.sample(4, beta=1.0).weights.tolist() == [1] * 4


def test_no_number_of_halvings_leaves_a_batch_without_weight():
    assert filled(1000, Smoothed(halvings=1e9)).sample(2).weights.tolist() == [0, 1]


def test_the_steps_of_a_sequence_fade_by_their_own_ages():
    buffer = SequenceBuffer(40, Smoothed(), 0, length=8, burn_in=2)
    for step in range(40):
        buffer.add(step, 0, 0.0, step + 1, 1.0, first=step == 0, source=0, state=np.zeros(4))
    batch = buffer.sample(8)
    ids, weights = (each[batch.weights > 0] for each in (batch.ids, batch.weights))
    assert len(ids) > 1
    assert weights == pytest.approx(16.0 ** ((ids - ids.max()) / 40))
