import re
import sys

import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import train
from toys import OBSERVATIONS

from per_dqn import load_policy


def inputs(policy, count):
    """Observations, and the same as one batch."""
    space = policy.observation_space
    space.seed(0)
    observations = [space.sample() for _ in range(count)]
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return observations, np.float32([spaces.flatten(space, obs) for obs in observations])
    return observations, np.array(observations)


@pytest.mark.parametrize("obs", [name for name in OBSERVATIONS if name != "sequence"])
def test_a_batch_gets_the_same_actions_as_single_observations(obs):
    job = "env=toys:Spaces-v0 steps=1 preprocess.scale_by_bounds=true"
    policy = load_policy(train(job, env_kwargs={"obs": obs, "action": "box"}))
    observations, batch = inputs(policy, 5)
    expected = [policy.act(each) for each in observations]
    np.testing.assert_allclose(policy(torch.from_numpy(batch)).detach(), expected, atol=1e-5)


@pytest.mark.parametrize(
    "job",
    [
        "env=MountainCar-v0 steps=1",
        "env=FrozenLake-v1 agent=rainbow",
        "env=MinAtar/Breakout-v0 network.dueling=true",
        "env=toys:Spaces-v0 +env_kwargs.obs=dict +env_kwargs.action=box",
        "env=toys:Spaces-v0 +env_kwargs.obs=mixed +env_kwargs.action=multi",
        "env=toys:Spaces-v0 +env_kwargs.obs=channels_last +env_kwargs.action=box agent=td3 steps=1",
    ],
)
def test_onnx_runtime_picks_the_same_actions(cli, job):
    run = train(job)
    assert cli(run.run_dir, "--output", "out/policy.onnx", command="export")[0] == 0
    session, policy = onnxruntime.InferenceSession("out/policy.onnx"), load_policy(run)
    for count in 1, 50:
        observations, batch = inputs(policy, count)
        [actions] = session.run(["action"], {"obs": batch})
        np.testing.assert_allclose(actions, [policy.act(obs) for obs in observations], atol=1e-5)


def test_evaluate_gives_the_mean_inside_its_interval(cli):
    code, out, _ = cli(train("eval.max_steps=500").run_dir, "--episodes", 30, command="evaluate")
    mean, low, high = map(float, re.findall(r"\d+\.\d\d", out))
    assert code == 0
    assert "over 30 episodes" in out
    assert 8 <= low < mean < high <= 500


@pytest.mark.parametrize(
    ("env", "video"),
    [
        ("CartPole-v1", "a b.mp4"),
        ("MinAtar/Breakout-v0", "a.gif"),
        ("ALE/Pong-v5 steps=1", "-a.mp4"),
    ],
)
def test_a_video_shows_movement(cli, env, video):
    run = train(f"env={env}")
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
