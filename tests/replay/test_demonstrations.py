import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from per_dqn.replay import Proportional, Rank, Uniform
from per_dqn.replay.demonstrations import DemonstrationBuffer


def with_demonstrations(count, capacity, scheme):
    buffer = DemonstrationBuffer(capacity, scheme, seed=0, bonus=2.0)
    for number in range(count):
        buffer.add(0.0, 0, -1.0 - number, 0.0, 0.5)
    buffer.keep()
    return buffer


@given(
    st.integers(1, 4),
    st.integers(1, 5),
    st.sampled_from([Proportional(), Rank(), Uniform()]),
    st.lists(st.integers(0, 12), max_size=6),
)
def test_the_ring_overwrites_only_the_agents_own_items(count, room, scheme, sizes):
    buffer, own = with_demonstrations(count, count + room, scheme), []
    for size in sizes:
        rewards = np.arange(len(own), len(own) + size, dtype=float)
        if size == 1:
            ids = [buffer.add(0.0, 0, rewards[0], 0.0, 0.5)]
        else:
            ids = buffer.extend(
                rewards, rewards * 0, rewards, rewards, rewards * 0, errors=rewards + 1
            )
        own += rewards.tolist()
        assert buffer.get(ids[-room:]).reward.tolist() == rewards[-room:].tolist()
        assert set(buffer.sample(200).reward.tolist()) == {*range(-count, 0), *own[-room:]}
        state, buffer = buffer.state_dict(), DemonstrationBuffer(count + room, scheme, bonus=2.0)
        buffer.load_state_dict(state)


def test_the_bonus_by_hand():
    buffer = with_demonstrations(1, 3, Proportional(alpha=1, eps=0))
    for _ in range(3):
        buffer.add(0.0, 0, 0.0, 0.0, 0.5)
    assert buffer.get([2, 3, 4]).reward.tolist() == [0, -1, 0]
    buffer.update_priorities([2, 3, 4], [1, -1, 4])
    assert buffer.probabilities().tolist() == pytest.approx([1 / 8, 3 / 8, 4 / 8])


def test_a_scheme_that_counts_on_ring_order_keeps_in_step():
    buffer = with_demonstrations(1, 3, Rank(alpha=1))
    buffer.add(0.0, 0, 0.0, 0.0, 0.5)
    buffer.add(0.0, 0, 0.0, 0.0, 0.5)
    buffer.update_priorities([0, 1, 2], [1, 2, 9])
    assert buffer.add(0.0, 0, 0.0, 0.0, 0.5) == 4  # It ties with the largest, and is the newest.
    assert buffer.probabilities([2, 3, 4]) == pytest.approx(np.array([2, 3, 6]) / 11)


@pytest.mark.parametrize("every", [1, 2, 3])
def test_a_reader_of_new_items_meets_each_demonstration_once(every):
    buffer, seen, rewards = with_demonstrations(2, 6, Uniform()), 0, []
    for step in range(1, 13):
        buffer.add(0.0, 0, float(step), 0.0, 0.5)
        if step % every == 0:
            rewards += buffer.get(buffer.ids_since(seen)).reward.tolist()
            seen = buffer.added
    assert rewards == [-1, -2, *range(1, 13)]


def test_a_demonstrations_draws_add_up_over_the_laps():
    buffer = with_demonstrations(1, 2, Uniform())
    for _ in range(5):
        buffer.add(0.0, 0, 0.0, 0.0, 0.5)
        buffer.sample(2)
    assert buffer.draws().tolist() == [5, 1]
