import numpy as np
import onnxruntime
import pytest
from gymnasium.vector.utils import concatenate, create_empty_array
from helpers import train
from tasks import Scripted

from per_dqn import load_policy
from per_dqn.errors import SettingsError


@pytest.mark.parametrize("obs", ["box", "discrete", "tuple", "dict", "grey", "mixed"])
def test_one_observation_or_a_batch_in_either_form(obs):
    policy = load_policy(
        train("env=toys:Spaces-v0 steps=60 backend=torch", env_kwargs={"obs": obs})
    )
    space = policy.observation_space
    space.seed(0)
    for count in 1, 2, 3:
        singles = [space.sample() for _ in range(count)]
        values = np.array([policy.q_values(each) for each in singles])
        assert values.shape == (count, 3)
        for batch in singles, concatenate(space, singles, create_empty_array(space, count)):
            np.testing.assert_allclose(policy.q_values(batch), values, rtol=1e-4, atol=1e-4)
            assert policy.act(batch).tolist() == [policy.act(each) for each in singles]
        assert policy.act(singles).tolist() == (5 + values.argmax(1)).tolist()


def test_what_does_not_fit_is_refused_with_both_shapes():
    policy = load_policy(train("steps=1"))
    for method in policy.act, policy.q_values:
        for shape in (3,), (2, 2), (4, 5), (2, 3, 4):
            with pytest.raises(ValueError, match=rf"shape \(4,\).*shape \({shape[0]},"):
                method(np.zeros(shape))
        with pytest.raises(ValueError, match="not finite"):
            method([0, 0, 0, np.nan])
    with pytest.raises(SettingsError, match="q_values is for DQN"):
        load_policy(train("env=Pendulum-v1 steps=1")).q_values(np.zeros(3))


@pytest.mark.extras
def test_a_masked_policy_and_its_export_pick_the_best_legal_action(cli):
    tuning = "agent.gamma=0 agent.lr=0.02 steps=1000 train.every=2"
    run = train(f"env=tasks:Doors-v0 action_mask=true {tuning}")
    policy, obs = load_policy(run, "last"), np.float32([[1], [2], [3]])
    masks = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]])
    assert policy.q_values(obs[0]).tolist() == pytest.approx([1, 2, 3, 4], abs=0.2)
    assert policy.act(obs, mask=masks).tolist() == [4, 2, 1]
    assert policy.act(obs[1], mask=masks[1]) == 2
    with pytest.raises(ValueError, match="needs the environment's mask"):
        policy.act(obs[0])
    for bad, message in (
        (masks[0], "one mask each"),
        (masks * 0, "no legal"),
        (masks[:, :3], "4 entr"),
    ):
        with pytest.raises(ValueError, match=message):
            policy.act(obs, mask=bad)
    assert "inputs: obs, mask." in cli(run.run_dir, "--which=last", command="export")[1]
    session = onnxruntime.InferenceSession("policy.onnx")
    assert session.run(["action"], {"obs": obs, "mask": masks > 0})[0].tolist() == [4, 2, 1]


@pytest.mark.parametrize("stack", [1, 2])
def test_a_mask_in_the_observation_is_obeyed_unasked(stack):
    job = (
        f"env=tasks:Doors-v0 +env_kwargs.place=obs action_mask=true preprocess.frame_stack={stack}"
    )
    policy = load_policy(train(f"{job} steps=1"))
    for door, mask in enumerate(np.eye(4, dtype=np.int8), 1):
        obs = {
            "observation": np.ones((stack, 1)),
            "action_mask": np.array([1 - mask, mask][-stack:]),
        }
        assert policy.act(obs if stack > 1 else {key: part[0] for key, part in obs.items()}) == door


def test_a_policy_without_memory_ignores_resets_and_rewards():
    policy, obs = load_policy(train("steps=1")), np.float32([0, 1, 0, 1])
    expected = policy.act(obs)
    policy.reset()
    assert policy.act(obs, reward=5.0) == expected
    with pytest.raises(TypeError):
        policy.act(obs, None, 5.0)


def test_an_observation_that_looks_like_a_batch_gets_one_action():
    obs = np.float32([[0.5, 0.5]])
    policy = load_policy(train("steps=1", env=lambda: Scripted(usual=obs)))
    assert policy.act(obs) in Scripted.action_space
    assert policy.act(np.zeros((3, 2))).shape == (3,)
