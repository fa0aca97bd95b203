import json
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import train

from per_dqn import load_policy
from per_dqn.config import Settings
from per_dqn.envs.make import EnvFactory
from per_dqn.envs.spaces import rebuild
from per_dqn.errors import EnvError
from per_dqn.inference.video import Video


@pytest.mark.extras
def test_a_model_has_the_spaces_own_types_and_describes_itself(cli):
    class Narrow(gym.Env):
        observation_space = spaces.Discrete(3, dtype=np.int32)
        action_space = spaces.MultiDiscrete([2, 2], np.int32, start=[0, 5])

        def reset(self, *, seed=None, options=None):
            return np.int32(1), {}

        def step(self, action):
            return np.int32(1), 0.0, True, False, {}

    run = train("steps=1", env=Narrow)
    assert load_policy(run).act(1).dtype == np.int32
    Path("policy.onnx").write_text("mine")
    for output, message in ("policy.onnx", "--force"), ("policy.tflite", "must end in .onnx"):
        code, _, error = cli(run.run_dir, "--output", output, command="export")
        assert (code, message in error) == (2, True)
    assert (Path("policy.onnx").read_text(), Path("policy.tflite").exists()) == ("mine", False)
    assert cli(run.run_dir, "--force", command="export")[0] == 0
    [action] = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"obs": np.int32([1])})
    assert action[0] in Narrow.action_space
    model = onnx.load("policy.onnx")
    assert [entry.version for entry in model.opset_import] == [18]
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["actions"] == [[0, 5], [0, 6], [1, 5], [1, 6]]
    assert rebuild(metadata["observation_space"]) == Narrow.observation_space


def filmed(*frames):
    env, shown = gym.Env(), iter(frames)
    env.render_mode, env.render = "rgb_array", lambda: next(shown)
    with Video("a.gif", EnvFactory(Settings(), lambda: env), ".", False).filming(env) as watch:
        for _ in frames:
            watch(0)
    return [int(frame[0, 0, 0]) for frame in imageio.mimread("a.gif")]


@pytest.mark.parametrize(
    ("dtype", "white"), [("u1", 255), ("i8", 255), ("f4", 255), ("f4", 1), ("f8", 1)]
)
@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 3)])
def test_a_video_has_the_true_greys(dtype, white, shape):
    frames = [np.full(shape, grey * white / 255).astype(dtype) for grey in (0, 102, 255, 1)]
    assert filmed(*frames) == [0, 102, 255, 1]


@pytest.mark.parametrize("frame", [None, "text", np.full((4, 4, 3), 999), np.zeros((3, 9, 9))])
def test_a_frame_that_is_no_picture_is_refused(frame):
    with pytest.raises(EnvError, match="needs render"):
        filmed(frame)


def test_an_environment_that_cannot_render_is_refused(cli):
    run = train("env=toys:Spaces-v0 steps=1")
    code, _, error = cli(run.run_dir, "--video=a.gif", command="evaluate")
    assert (code, "rgb_array render mode" in error, Path("a.gif").exists()) == (2, True, False)


def test_a_video_replaces_no_file_of_the_users(cli):
    run = train("env=MinAtar/Breakout-v0 steps=1 backend=torch")
    Path("a.gif").write_text("mine")
    code, _, error = cli(run.run_dir, "--video=a.gif", command="evaluate")
    assert (code, "--force" in error, Path("a.gif").read_text()) == (2, True, "mine")
    assert cli(run.run_dir, "--video=a.gif", "--force", "--episodes=1", command="evaluate")[0] == 0
    assert len(imageio.mimread("a.gif")) > 3


@pytest.mark.processes
@pytest.mark.parametrize(
    ("env", "video"),
    [
        ("CartPole-v1", "a b.mp4"),
        ("ALE/Pong-v5", "-a.mp4"),
    ],
)
def test_a_video_shows_movement(cli, env, video):
    run = train(f"env={env} steps=1 backend=torch")
    assert cli(run.run_dir, "--episodes=1", f"--video={video}", command="evaluate")[0] == 0
    frames = imageio.mimread(f"./{video}")
    assert len(frames) > 3
    assert min(frames[0].shape[:2]) >= 240
    assert not np.array_equal(frames[0][..., :3], frames[-1][..., :3])


@pytest.mark.parametrize(
    ("command", "options", "module", "extra"),
    [("evaluate", ["--video=a.mp4"], "imageio", "video"), ("export", [], "onnx", "onnx")],
)
def test_a_missing_extra_gives_the_install_command(
    cli, monkeypatch, command, options, module, extra
):
    run = train("steps=1")
    monkeypatch.setitem(sys.modules, module, None)
    code, _, err = cli(run.run_dir, *options, command=command)
    assert code == 2
    assert f"pip install 'per-dqn[{extra}]'" in err


@pytest.mark.parametrize("command", ["evaluate", "export"])
def test_a_folder_without_a_run(cli, command):
    code, _, err = cli(".", command=command)
    assert code == 2
    assert "holds no run" in err
