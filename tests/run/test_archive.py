import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from helpers import flip_a_byte, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from per_dqn.errors import RunError, SettingsError
from per_dqn.replay import PrioritizedReplayBuffer, Uniform
from per_dqn.run import archive
from per_dqn.run.archive import DamagedError, read_archive, write_archive

STATE = {
    "numbers": [1, 2**100, 0.1, None, True, "текст"],
    "array": np.arange(6).reshape(2, 3),
    "scalar": torch.tensor(0.5),
    "arrays": [np.ones(2), np.zeros(0)],
    "frames": [b"ab", b"cd"],
    "odd keys": {1: "a", "$stored": "b"},
}


def load(path):
    with read_archive(path) as state:
        return plain(state)


def test_a_round_trip_that_numpy_can_open_without_pickles(tmp_path):
    write_archive(tmp_path / "a.npz", STATE)
    assert load(tmp_path / "a.npz") == plain(STATE)
    with np.load(tmp_path / "a.npz", allow_pickle=False) as contents:
        assert contents["0"].tolist() == [[0, 1, 2], [3, 4, 5]]


NUMBERS = hnp.boolean_dtypes() | hnp.integer_dtypes(endianness="=") | st.just(np.dtype("f4"))
ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=3) | st.sampled_from(["$stored", "storage", "blocks"]),
    st.binary(max_size=2),
    NUMBERS.flatmap(hnp.from_dtype),
)
KEYS = ATOMS | st.tuples(ATOMS, ATOMS) | st.frozensets(st.integers(), max_size=2)
ARRAYS = hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=2))
TENSORS = hnp.arrays(np.float32, hnp.array_shapes(min_dims=0, max_side=2)).map(torch.tensor)


def containers(items):
    lists, dicts = st.lists(items, max_size=3), st.dictionaries(KEYS, items, max_size=3)
    queues = st.builds(deque, lists, st.sampled_from([None, 5]))
    return lists | lists.map(tuple) | queues | dicts | dicts.map(OrderedDict)


LEAVES = st.one_of(
    *(ATOMS, ARRAYS, TENSORS, st.sets(KEYS, max_size=3), st.lists(ARRAYS, max_size=2)),
    *(st.lists(st.binary(max_size=2), max_size=3), st.lists(KEYS, max_size=3).map(Counter)),
)


def exactly(value):
    """Comparable, with every type, and with NaN equal to itself."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return type(value), plain(value)
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, map(exactly, value)))
    if isinstance(value, dict | list | tuple | deque):
        items = value.items() if isinstance(value, dict) else value
        return type(value), getattr(value, "maxlen", None), list(map(exactly, items))
    return type(value), repr(value)


@settings(max_examples=100)
@given(st.recursive(LEAVES, containers, max_leaves=5))
def test_whatever_is_taken_comes_back_exactly_and_outlives_the_file(tmp_path, value):
    write_archive(tmp_path / "a.npz", {"mine": value})
    with read_archive(tmp_path / "a.npz") as state:
        found = state["mine"]
    assert exactly(found) == exactly(value)


@pytest.mark.parametrize(
    "value",
    [np.array([print]), defaultdict(list), namedtuple("P", "x")(1), np.ma.zeros(1), 1j, range(2)],
)
def test_the_rest_is_refused_by_its_place(tmp_path, value):
    with pytest.raises(SettingsError, match=rf"{type(value).__name__} at state\.mine\.x"):
        write_archive(tmp_path / "a.npz", {"mine": {"x": [value]}})
    assert not list(tmp_path.iterdir())


def test_any_changed_byte_is_detected(tmp_path):
    path = tmp_path / "a.npz"
    write_archive(path, STATE)
    for position in range(path.stat().st_size):
        flip_a_byte(path, position)
        with pytest.raises(DamagedError):
            load(path)
        flip_a_byte(path, position)


def test_a_newer_format_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT", 7)
        write_archive(tmp_path / "a.npz", STATE)
    with pytest.raises(RunError, match="format 7"):
        load(tmp_path / "a.npz")


def test_a_write_that_the_system_cuts_short_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / "a.npz"
    write_archive(path, STATE)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"could not write .*a\.npz"):
            write_archive(path, {"big": np.zeros(100_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    assert load(path) == plain(STATE)


def test_a_buffer_is_streamed_both_ways(tmp_path):
    count, size = 20_000, 160e6
    saved, loaded = (PrioritizedReplayBuffer(count, Uniform(), seed=0) for _ in range(2))
    obs = np.broadcast_to(np.arange(count, dtype=np.float32)[:, None], (count, 1000))
    saved.extend(obs, np.zeros(count), np.zeros(count), obs, np.zeros(count))
    tracemalloc.start()
    write_archive(tmp_path / "a.npz", saved.state_dict())
    writing_peak = tracemalloc.get_traced_memory()[1]
    with read_archive(tmp_path / "a.npz") as state:
        loaded.load_state_dict(state)
    reading_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert writing_peak < 0.3 * size
    assert reading_peak < 1.3 * size
    assert plain(loaded.sample(99)) == plain(saved.sample(99))
