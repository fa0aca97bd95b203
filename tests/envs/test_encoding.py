"""What counts as an image, and in what units each part is stored."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box
from helpers import train

import per_dqn
from per_dqn.envs.encoding import decide
from per_dqn.envs.observations import observations_for
from per_dqn.errors import SettingsError

RNG = np.random.default_rng(0)
HILL = np.add.outer(np.sin(np.arange(40) / 6), np.cos(np.arange(48) / 5))
SCREEN = Box(0, 255, (40, 48, 3), np.uint8)


def free(*shape):
    return Box(-np.inf, np.inf, shape)


def codes(*shape, high=10):
    return RNG.integers(high + 1, size=shape)


IMAGES = {
    "a photograph": (SCREEN, np.dstack([60 * (HILL + 2)] * 3).round()),
    "a black first screen": (SCREEN, np.zeros(SCREEN.shape)),
    "a screen that fades in": (SCREEN, codes(*SCREEN.shape, high=3)),
    "a small grey picture": (Box(0, 255, (12, 12), np.uint8), codes(12, 12, high=255)),
    "planes of switches": (Box(0, 1, (10, 10, 4), bool), codes(10, 10, 4, high=1)),
    "switches declared as bytes": (Box(0, 255, (10, 10, 4), np.uint8), codes(10, 10, 4, high=1)),
    "switches declared unbounded": (free(4, 9, 9), codes(4, 9, 9, high=1)),
    "floats up to 1": (Box(0, 1, (8, 8, 2)), RNG.random((8, 8, 2))),
    "a standardised picture": (free(3, 40, 48), RNG.normal(size=(3, 40, 48))),
    "a heat map near 300": (free(40, 48), 300 + 5 * HILL),
    "depth in millimetres": (Box(0, 65535, (40, 48, 1), np.uint16), (900 * (HILL + 3)).round()),
}
TABLES = {
    "a board": (Box(0, 1, (3, 3, 2), np.int8), codes(3, 3, 2, high=1)),
    "a small view of codes": (Box(0, 255, (7, 7, 3), np.uint8), codes(7, 7, 3)),
    "a larger view of codes": (Box(0, 255, (16, 16, 3), np.uint8), codes(16, 16, 3)),
    "a map of codes": (Box(0, 255, (12, 12), np.uint8), codes(12, 12)),
    "features near 300": (free(10, 10, 3), 300 + RNG.normal(size=(10, 10, 3))),
    "the same, bounded": (Box(0, 1000, (10, 10, 3)), 300 + RNG.normal(size=(10, 10, 3))),
    "prices over time": (free(60, 40), RNG.normal(size=(60, 40)).cumsum(0) + 99 * RNG.random(40)),
    "shares of 1 over time": (Box(0, 1, (60, 40)), RNG.random((60, 40))),
    "mixed units": (free(32, 50, 3), RNG.random((32, 50, 3)) * [1, 50, 1e4]),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_reaches_the_network_at_about_unit_size(name):
    space, example = IMAGES[name]
    image = observations_for(space, decide(space, example))
    inputs = image.encode(example) * image.gain
    assert inputs.ndim == 3
    assert abs(inputs).max() <= 1
    assert np.ptp(inputs) > 0.15 or not example.any()


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_read_flat(name):
    space, example = TABLES[name]
    table = observations_for(space, decide(space, example))
    np.testing.assert_allclose(table.encode(example), example.ravel(), rtol=1e-6)


@pytest.mark.parametrize(
    ("frame", "frames", "stored"),
    [((3, 2), 3, (18,)), ((9,), 10, (90,)), ((8, 8), 8, (8, 8, 8)), ((9, 12, 3), 2, (6, 9, 12))],
)
def test_the_axis_of_a_stack_is_no_side_of_an_image(frame, frames, stored):
    space = Box(0, 255, (frames, *frame), np.uint8)
    example = codes(*space.shape, high=255)
    found = observations_for(space, decide(space, example, frames=frames)).encode(example)
    assert found.shape == stored
    if len(frame) == 2:
        assert found.ravel().tolist() == example.ravel().tolist()


BOARD = Box(0, 1, (3, 3, 2))
PARTS = spaces.Dict(board=BOARD, eyes=spaces.Dict(left=SCREEN, right=SCREEN), speed=free(2))


@pytest.mark.parametrize(
    ("choice", "images"),
    [
        (None, [0, 1, 1, 0]),
        (True, [1, 1, 1, 0]),
        (False, [0, 0, 0, 0]),
        ({"board": True, "eyes.left": False}, [1, 0, 1, 0]),
        ({"eyes.right": True, "eyes": False}, [0, 0, 1, 0]),
    ],
)
def test_the_user_has_the_last_word_on_each_part(choice, images):
    assert [encoding.image for encoding in decide(PARTS, image=choice)] == images


@pytest.mark.parametrize(
    ("space", "choice", "message"),
    [
        (PARTS, {"eye": True}, "no part 'eye'; its parts are .'board', 'eyes.left'"),
        (PARTS, {"speed": True}, "image.speed=true needs a Box"),
        (SCREEN, {"camera": False}, "set preprocess.image itself"),
        (free(4), True, "image=true needs a Box"),
    ],
)
def test_a_choice_that_fits_no_part_is_refused(space, choice, message):
    with pytest.raises(SettingsError, match=message):
        decide(space, image=choice)


def test_text_is_refused_under_its_key():
    with pytest.raises(SettingsError, match=r"part 'mission' is a Text.*FilterObservation"):
        decide(spaces.Dict(image=SCREEN, mission=spaces.Text(9)))


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32])
def test_a_far_reading_keeps_its_last_digits(dtype):
    space, first = Box(0, 2 * 10**9, (2,), dtype), np.array([10**9 + 1, 7], dtype)
    encode = observations_for(space, decide(space, first)).encode
    assert encode(first + 3).tolist() == [1e9, 10, 3]
    assert encode(first % 10).tolist() == [1, 7, -1e9]  # Had the first been a glitch.


class Sign(gym.Env):
    """Pays 1 for naming the sign of the first feature. Random play scores 10, and the best 20."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(3, 2), offset=300.0):
        self.observation_space, self._offset = Box(-np.inf, np.inf, shape, np.float64), offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        return self._look(), {}

    def step(self, action):
        reward, self._time = float(action == (self._readings.flat[0] > 0)), self._time + 1
        return self._look(), reward, False, self._time == 20, {}

    def _look(self):
        self._readings = self.np_random.normal(size=self.observation_space.shape)
        return self._readings + self._offset


class Grid(gym.Env):
    """Its space could be a picture's. `high` says what it really shows."""

    observation_space, action_space = Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(2)

    def __init__(self, high):
        self._high = high

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(self._high + 1, size=(8, 8, 3)), 0.0, False, False, {}


gym.register("Grid-v0", Grid, max_episode_steps=5)


def test_a_run_says_how_it_reads_and_keeps_to_that(capsys):
    def run(high, **settings):
        job = {"steps": 20, "env_kwargs": {"high": high}, "backend": "torch", "eval.episodes": 1}
        result = per_dqn.train(env="Grid-v0", replay={"capacity": 50}, **job, **settings)
        return result, per_dqn.load_policy(result).task.observations.shape

    flat, shape = run(10)
    assert shape == (192,)
    assert "as a row of 192 numbers, not as an image" in capsys.readouterr().out
    assert run(255)[1] == (3, 8, 8)
    assert "as an image of 8x8, with 3 channels" in capsys.readouterr().out
    assert run(255, init_from=flat)[1] == (192,)
    assert run(10, preprocess={"image": True})[1] == (3, 8, 8)
    assert run(10, network={"conv": [[4, 3, 1]]})[1] == (3, 8, 8)


@pytest.mark.extras
def test_a_policy_and_its_export_keep_those_digits(cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = train("agent.gamma=0 agent.lr=0.02 steps=600", env=lambda: Sign((1,), 1e9))
    obs = 1e9 + np.array([[-1.5], [1.5]])
    assert per_dqn.load_policy(run).act(obs).tolist() == [0, 1]
    assert cli(run.run_dir, command="export")[0] == 0
    assert onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": obs})[0].tolist() == [0, 1]


class TicTacToe(gym.Env):
    """Against a random player. A win pays 1, and a loss -1."""

    observation_space, action_space = Box(0, 1, (3, 3, 2), np.int8), spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._board = np.zeros((3, 3, 2), np.int8)
        return self._board.copy(), {}

    def step(self, action):
        for player, reward in enumerate((1.0, -1.0)):
            own = self._board[..., player]
            own.flat[action] = 1
            won = 3 in (*own.sum(0), *own.sum(1), own.trace(), own[::-1].trace())
            if won or not self.action_masks().any():
                return self._board.copy(), reward * won, True, False, {}
            action = self.np_random.choice(np.flatnonzero(self.action_masks()))
        return self._board.copy(), 0.0, False, False, {}

    def action_masks(self):
        return ~self._board.any(2).ravel()


def last_returns(episodes, env, **settings):
    run = per_dqn.train(env=env, quiet=True, **settings)
    return np.array(per_dqn.evaluate(run, env=env, which="last", episodes=episodes).policy.values)


@pytest.mark.learning
def test_a_stacked_table_near_300_is_learned():
    assert last_returns(50, Sign, steps=10_000, preprocess={"frame_stack": 3}).mean() >= 18


@pytest.mark.learning
def test_a_board_is_learned():
    assert (last_returns(300, TicTacToe, steps=20_000) < 0).sum() <= 10


@pytest.mark.learning
def test_minigrids_codes_are_learned():
    wrappers = [pytest.importorskip("minigrid.wrappers").ImgObsWrapper]
    env = "minigrid:MiniGrid-Empty-Random-6x6-v0"
    assert last_returns(50, env, steps=20_000, wrappers=wrappers).mean() >= 0.9
