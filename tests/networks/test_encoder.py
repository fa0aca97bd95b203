"""A user's feature extractor under our heads, and the trials of a user's network."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import final_state, train
from torch import nn

import per_dqn
from per_dqn.agents.encoder import build_encoder
from per_dqn.config import Settings
from per_dqn.envs.task import Task
from per_dqn.errors import SettingsError
from per_dqn.inference.export import export

WINDOW = spaces.Box(-np.inf, np.inf, (6, 3))
BOTH = spaces.Dict({"window": WINDOW, "side": spaces.Discrete(2)})
UNSCALED = Settings(normalize={"observations": False}).normalize
PICTURE = spaces.Box(0, 255, (10, 12, 3), np.uint8)


class Trend(gym.Env):
    """Pays for naming the way that a window's first column went, or the other if `side` is 1."""

    def __init__(self, space=WINDOW, continuous=False):
        self.observation_space = space
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        window, side = self.np_random.normal(300, 5, (6, 3)), self.np_random.integers(2)
        self._up = (window[-1, 0] > window[0, 0]) != (side and self.observation_space is BOTH)
        if self.observation_space is PICTURE:
            return self.np_random.integers(256, size=PICTURE.shape, dtype=np.uint8), {}
        obs = np.float32(window)
        return obs if self.observation_space is WINDOW else {"window": obs, "side": side}, {}

    def step(self, action):
        sign = float(np.ravel(action)[0]) if np.ndim(action) else 2.0 * action - 1
        reward = sign if self._up else -sign
        return self.reset()[0], reward, True, False, {}


class Conv(nn.Module):
    def __init__(self, input_shape, outputs, channels=8):
        super().__init__()
        steps, features = input_shape
        self.conv = nn.Conv1d(features, channels, 3)
        self.out = nn.Linear(channels * (steps - 2), outputs)

    def forward(self, window):
        return self.out(self.conv(window.transpose(1, 2)).relu().flatten(1))


class TwoBranches(nn.Module):
    """As is usual for Stable-Baselines3, it chooses its own width."""

    def __init__(self, shapes, outputs):
        super().__init__()
        self.window, self.side = Conv(shapes["window"], 16), nn.Linear(*shapes["side"], 8)

    def forward(self, obs):
        return torch.cat([self.window(obs["window"]), self.side(obs["side"])], 1)


class Lstm(nn.Module):
    def __init__(self, input_shape, outputs, batch_first=True):
        super().__init__()
        self.lstm = nn.LSTM(input_shape[-1], 8, batch_first=batch_first)
        self.out = nn.Linear(8, outputs)
        nn.init.zeros_(self.out.weight)  # It hides all that comes before it.

    def forward(self, x):
        states = self.lstm(x)[0]
        return self.out(states[:, -1] if states.ndim == 3 else states)


class Cnn(nn.Sequential):
    def __init__(self, input_shape, outputs):
        channels, height, width = input_shape
        layers = nn.Conv2d(channels, 2, 3), nn.BatchNorm2d(2), nn.Flatten()
        super().__init__(*layers, nn.Linear(2 * (height - 2) * (width - 2), outputs))


class Echo(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.input_shape = input_shape

    def forward(self, obs):
        self.obs = obs
        return torch.zeros(2, 1)


def trained(job, space, encoder, **network):
    continuous = "sac" in job or "td3" in job
    network = {"encoder": encoder, **network} if encoder else network
    return train(job, env=lambda: Trend(space, continuous), network=network)


@pytest.mark.parametrize("with_picture", [False, True])
def test_an_encoder_gets_each_part_in_its_declared_shape(with_picture):
    far = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    parts = {"a": WINDOW, "b": spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, ())]), "d": far}
    space = spaces.Dict(parts | {"c": PICTURE} if with_picture else parts)
    window, picture = np.arange(18.0).reshape(6, 3), np.arange(360).reshape(10, 12, 3) % 256
    first = {"a": window, "b": (2, 0.5), "c": np.uint8(picture), "d": np.array([7, 1.7e9])}
    first = {key: first[key] for key in space}
    settings = Settings(
        network={"encoder": Echo}, preprocess={"image": {"c": True} if with_picture else False}
    )
    task = Task.of(settings, space, spaces.Discrete(2), (first, {}))
    learner = per_dqn.agents.DQN(settings.model_copy(update={"normalize": UNSCALED}), task)
    stored = task.observations.encode(first | {"d": np.array([7, 1.7e9 + 3])})
    encoder, _ = build_encoder(settings, task.observations, 5)
    encoder(learner.inputs(torch.from_numpy(stored[None])))

    shapes, obs = encoder[1].input_shape, encoder[1].obs
    assert shapes.pop("c", None) == ((3, 10, 12) if with_picture else None)
    assert shapes == {"a": (6, 3), "b": ((3,), (1,)), "d": (2,)}
    assert obs["a"].tolist() == [window.tolist()]
    assert [part.tolist() for part in obs["b"]] == [[[0, 0, 1]], [[0.5]]]
    assert obs["d"].tolist() == [[7, 3]]  # A huge number counts from its first value.
    if with_picture:
        assert obs["c"][0].numpy() == pytest.approx(picture.transpose(2, 0, 1) / 255)


@pytest.mark.parametrize(
    ("agent", "space", "encoder"),
    [
        ("dqn", BOTH, TwoBranches),
        ("sac", WINDOW, Conv),
        pytest.param("dqn", WINDOW, Conv, marks=pytest.mark.learning),
        pytest.param("sac", BOTH, TwoBranches, marks=pytest.mark.learning),
    ],
)
@pytest.mark.extras
def test_it_is_compiled_learns_resumes_exactly_and_exports(agent, space, encoder):
    job = f"agent={agent} backend=fused agent.batch_size=32 agent.lr=0.005 train.every=1"
    job += " replay.capacity=2000 train.horizon=1500 eval.episodes=100"
    whole, part = (trained(f"{job} steps={steps}", space, encoder) for steps in (1500, 700))
    assert whole.summary["backend"] == "fused"
    assert whole.final_return > 0.4  # Guessing earns 0, give or take 0.1.
    per_dqn.train(resume=part, steps=1500, env=lambda: Trend(space, agent == "sac"), quiet=True)
    assert final_state(part.run_dir) == final_state(whole.run_dir)

    export(whole, "policy.onnx")
    session, policy = onnxruntime.InferenceSession("policy.onnx"), per_dqn.load_policy(whole)
    for seed in range(4):
        obs = Trend(space).reset(seed=seed)[0]
        inputs = obs if space is BOTH else {"obs": obs}
        [action] = session.run(["action"], {key: np.array([x]) for key, x in inputs.items()})
        assert action[0] == pytest.approx(policy.act(obs), abs=1e-4)


@pytest.mark.parametrize(
    ("job", "space", "encoder"),
    [
        ("agent=rainbow", BOTH, TwoBranches),
        ("agent=td3", WINDOW, Lstm),
        ("agent=sac", PICTURE, Cnn),
        ("memory=true explore=deep recurrent.length=8", WINDOW, Conv),
    ],
)
def test_every_head_goes_on_it(job, space, encoder):
    run = trained(f"{job} steps=70", space, encoder)
    assert any(isinstance(each, encoder) for each in per_dqn.load_policy(run).modules())
    assert run.summary["updates"] == 4


def test_a_users_network_for_images_trains_under_sac():
    assert trained("agent=sac steps=60", PICTURE, None, _target_=Cnn).summary["updates"] == 2


@pytest.mark.parametrize(
    "network",
    [{"_target_": Lstm}, {"encoder": {"_target_": Lstm, "batch_first": False}}],
    ids=["the flat row", "time first"],
)
def test_a_network_that_takes_the_batch_for_time_is_refused(network):
    with pytest.raises(SettingsError, match=r"Lstm mixes the rows of a batch.*memory=true"):
        train(env=Trend, network=network)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"_target_": Conv}, r"built with \(\(18,\), 2\).*network.encoder.*ValueError"),
        ({"encoder": Cnn}, r"Cnn, built with \(\(6, 3\), 128\), raised ValueError"),
        ({"encoder": nn.Identity}, r"must give \[batch, features\], but gave \(2, 6, 3\)"),
    ],
)
def test_a_network_that_does_not_fit_is_told_what_it_was_given(network, message):
    with pytest.raises(SettingsError, match=message):
        train(env=Trend, network=network)
