import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from helpers import plain
from hypothesis import given
from hypothesis import strategies as st

from per_dqn.replay import FrameStorage, PrioritizedReplayBuffer, Proportional
from per_dqn.replay.n_step import NStepWindow
from per_dqn.run.archive import read_archive, write_archive


class Noise(gym.Env):
    action_space = gym.spaces.Discrete(1)

    def __init__(self, side, end_chance):
        self.observation_space = gym.spaces.Box(0, 255, (side, side), np.uint8)
        self._end_chance = end_chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        terminated, truncated = self.np_random.random(2) < self._end_chance
        return frame, self.np_random.random(), terminated, truncated, {}


def play(buffers, steps, stack=4, n=3, envs=2, side=3, end_chance=0.1, axis=0):
    def sink(obs, action, reward, next_obs, discount):
        obs, next_obs = np.moveaxis(obs, 0, axis), np.moveaxis(next_obs, 0, axis)
        for buffer in buffers:
            buffer.add(obs, action, reward, next_obs, discount)

    games = [
        gym.wrappers.FrameStackObservation(Noise(side, end_chance), stack) for _ in range(envs)
    ]
    windows = [NStepWindow(n, 0.9, sink) for _ in games]
    seen = [game.reset(seed=seed)[0] for seed, game in enumerate(games)]
    for step in range(steps):
        i = step % envs
        obs, reward, terminated, truncated, _ = games[i].step(0)
        if terminated or truncated:
            windows[i].finish(seen[i], 0, reward, obs, terminated)
            obs = games[i].reset()[0]
        else:
            windows[i].push(seen[i], 0, reward, obs)
        seen[i] = obs


@given(
    capacity=st.integers(1, 40),
    steps=st.integers(15, 150),
    stack=st.integers(1, 4),
    n=st.integers(1, 5),
    envs=st.integers(1, 3),
    axis=st.sampled_from([0, -1]),
    window=st.sampled_from([2, 2048]),
)
def test_frames_give_the_same_batches_as_plain_storage(capacity, axis, window, **scenario):
    storages = None, FrameStorage(axis, window)
    buffers = [PrioritizedReplayBuffer(capacity, seed=0, storage=storage) for storage in storages]
    play(buffers, axis=axis, **scenario)
    assert plain(buffers[0].sample(2 * capacity)) == plain(buffers[1].sample(2 * capacity))


def test_mass_beside_the_write_head_gives_a_valid_batch():
    storages = None, FrameStorage()
    buffers = [PrioritizedReplayBuffer(20, Proportional(1.0), 0, storage=s) for s in storages]
    play(buffers, steps=75)
    newest = buffers[0].added - 1
    for buffer in buffers:
        buffer.update_priorities([newest, newest - 19], [1e12, 1e12])
    expected, found = (buffer.sample(8) for buffer in buffers)
    assert set(found.ids) == {newest, newest - 19}
    assert plain(found) == plain(expected)


def test_stacked_frames_cost_about_one_frame_a_transition():
    capacity = 2000
    tracemalloc.start()
    buffer = PrioritizedReplayBuffer(capacity, storage=FrameStorage(window=200))
    loaded = tracemalloc.take_snapshot()
    play([buffer], steps=2 * capacity, envs=3, side=84, end_chance=0.001)
    growth = tracemalloc.take_snapshot().compare_to(loaded, "filename")
    tracemalloc.stop()
    used = sum(entry.size_diff for entry in growth if "storage.py" in str(entry.traceback))
    assert used / capacity == pytest.approx(84 * 84, rel=0.05)


def test_frames_are_saved_once_and_come_back(tmp_path):
    saved, loaded = (PrioritizedReplayBuffer(300, seed=s, storage=FrameStorage()) for s in (0, 1))
    play([saved], steps=400, side=84, end_chance=0.01)
    write_archive(tmp_path / "state.npz", saved.state_dict())
    assert (tmp_path / "state.npz").stat().st_size < 1.1 * 300 * 84 * 84
    with read_archive(tmp_path / "state.npz") as state:
        loaded.load_state_dict(state)
    assert plain(loaded.sample(50)) == plain(saved.sample(50))
