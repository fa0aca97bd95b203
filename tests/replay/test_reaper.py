from pathlib import Path

import numpy as np
import pytest
from helpers import final_state, train
from hypothesis import given
from hypothesis import strategies as st

from per_dqn.replay import Mixed, PrioritizedReplayBuffer, ReaPER, reaper
from per_dqn.run.archive import read_archive, write_archive


def add(buffer, episode, ends=False):
    return buffer.add(0.0, 0, 0.0, 0.0, 0.5, episode=episode, episode_ends=ends)


def test_masses_by_hand():
    buffer = PrioritizedReplayBuffer(9, ReaPER(alpha=0.5, omega=1, eps=1e-12))
    for episode, ends in (7, False), (8, False), (7, False), (7, True), (8, False):
        add(buffer, episode, ends)
    buffer.update_priorities(range(5), [1, 4, -9, 4, 1])
    # Episode 7 has the errors 1, 9, 4. Episode 8 goes on, so it too divides by 14.
    masses = np.array([1 * 1, 4 * 2, 10 * 3, 14 * 2, 5 * 1]) / 14
    np.testing.assert_allclose(buffer.probabilities(), masses / masses.sum(), rtol=1e-6)


def naive_probabilities(items, alpha, omega):
    """`items` are [episode, error], oldest first, and an episode says whether it has ended."""
    sums = {id(e): sum(error for other, error in items if other is e) for e, _ in items}
    masses = []
    for index, (episode, error) in enumerate(items):
        so_far = sum(earlier for other, earlier in items[: index + 1] if other is episode)
        total = sums[id(episode)] if episode["ended"] else max(sums.values())
        masses.append((so_far / total) ** omega * error**alpha)
    return np.array(masses) / sum(masses)


ADD = st.tuples(st.integers(0, 2), st.sampled_from([False, False, True]))
UPDATE = st.lists(st.tuples(st.integers(0, 99), st.floats(0, 50)), min_size=1, max_size=3)


@given(st.integers(1, 9), st.lists(st.one_of(ADD, ADD, UPDATE, st.none()), min_size=9, max_size=40))
def test_against_a_naive_twin(capacity, operations):
    def empty():
        return PrioritizedReplayBuffer(capacity, ReaPER(0.7, 0.4, eps=0.01))

    buffer, items, under_way = empty(), [], {}
    for operation in [(0, False), *operations]:
        if operation is None:
            write_archive(path := Path("state.npz"), buffer.state_dict())
            with read_archive(path) as state:
                (buffer := empty()).load_state_dict(state)
        elif isinstance(operation, tuple):
            key, ends = operation
            add(buffer, key, ends)
            episode = under_way.setdefault(key, {})
            items.append([episode, max([error for _, error in items], default=1.0)])
            items, episode["ended"] = items[-capacity:], ends
            if ends:
                del under_way[key]
        else:
            places, errors = [at % len(items) for at, _ in operation], [e for _, e in operation]
            buffer.update_priorities(buffer.added - len(items) + np.array(places), errors)
            for place, error in zip(places, errors, strict=True):
                items[place][1] = error + 0.01
        expected = naive_probabilities(items, 0.7, 0.4)
        np.testing.assert_allclose(buffer.probabilities(), expected, rtol=1e-5)
    drawn = buffer.sample(2000).ids - (buffer.added - len(items))
    np.testing.assert_allclose(np.bincount(drawn, minlength=len(items)) / 2000, expected, atol=2e-3)


def test_an_update_rewrites_only_its_own_episode_and_the_unfinished_ones(monkeypatch):
    monkeypatch.setattr(reaper, "_LONGEST", 10)
    buffer, written = PrioritizedReplayBuffer(100, ReaPER()), []
    for _ in range(93):
        add(buffer, 0)
    buffer.probabilities()
    monkeypatch.setattr(buffer.scheme._masses, "set", lambda slots, _: written.extend(slots))
    buffer.update_priorities([25], [3.0])
    buffer.probabilities()
    assert sorted(written) == [*range(20, 30), 90, 91, 92]


def test_it_asks_for_the_episode_before_anything_changes():
    buffer = PrioritizedReplayBuffer(2, Mixed(ReaPER()))
    with pytest.raises(ValueError, match="needs episode and episode_ends"):
        buffer.add(0.0, 0, 0.0, 0.0, 0.5)
    assert add(buffer, 3) == 0


def test_a_run_tells_it_each_environments_episodes():
    run = train("env=toys:OneState-v0 replay=reaper num_envs=2 agent.n_step=3 steps=60")
    replay = final_state(run.run_dir)["replay"]
    records = np.frombuffer(replay["scheme"]["record"][2], np.int64)[:60]
    assert np.unique(records, return_counts=True)[1].tolist() == [5] * 12
    assert replay["scheme"]["open"] == []
