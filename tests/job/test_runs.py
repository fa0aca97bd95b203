"""Whole runs, through the public interface."""

import importlib.metadata
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from helpers import TINY, events, final_state, train
from toys import OBSERVATIONS

import per_dqn
from per_dqn import load_policy
from per_dqn.errors import NonFiniteError
from per_dqn.run.folder import RunFolder
from per_dqn.training.diagnostics import effective_sample_size


def test_the_default_command_solves_cartpole(cli):
    code, out, _ = cli("env=CartPole-v1")
    [folder] = Path("runs").iterdir()
    assert code == 0
    assert "Backend: fused" in out
    assert "Step 25,000 of 50,000: return" in out
    assert f"tensorboard --logdir {folder.absolute()}" in out
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["env"], summary["steps"], summary["updates"]) == ("CartPole-v1", 50_000, 24_500)
    assert summary["versions"]["torch"] == importlib.metadata.version("torch")
    assert summary["best_return"] == summary["final_return"] >= 475

    policy, env = load_policy(folder, "last"), gym.make("CartPole-v1")
    obs, _ = env.reset(seed=1234)
    for _ in range(475):
        obs, _, terminated, _, _ = env.step(policy.act(obs))
        assert not terminated


def test_the_curves():
    run = train("beta=0.1 agent.epsilon_end=0.1 agent.epsilon_fraction=0.5 agent.lr=0.003")
    curves = events(run.run_dir)
    assert set(curves) >= {
        *("train/episode_return", "train/loss", "train/q_value", "train/td_error", "eval/return"),
        *("train/steps_per_second", "replay/effective_sample_size", "replay/sample_age"),
        *("replay/priorities", "replay/weights", "_hparams_/session_start_info"),
    }
    for tag, values in {
        "replay/beta": [0.4, 0.7, 1.0],
        "train/epsilon": [0.4, 0.1, 0.1],
        "train/learning_rate": [0.002, 0.001, 0],
    }.items():
        np.testing.assert_allclose(
            curves[tag], list(zip([100, 200, 300], values, strict=True)), 1e-6
        )
    assert all(0 < share < 1 for _, share in curves["replay/effective_sample_size"])
    assert effective_sample_size(np.array([1.0, 0.5])) == 0.9


@pytest.mark.parametrize(
    "job", ["backend=fused", "backend=torch", "agent=rainbow", "env=Pendulum-v1"]
)
def test_the_seed_decides_the_run_and_evaluation_does_not(job):
    first = final_state(train(job).run_dir)
    assert final_state(train(f"{job} eval.every=70 eval.episodes=2").run_dir) == first
    assert final_state(train(f"{job} seed=1").run_dir)["learner"] != first["learner"]


def test_the_callers_torch_is_left_as_it_was():
    torch.set_num_threads(2)
    before = torch.get_rng_state()
    load_policy(train("agent=rainbow"))
    assert torch.get_num_threads() == 2
    assert torch.equal(torch.get_rng_state(), before)
    torch.set_num_threads(1)


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_q_bootstraps_through_time_limits(backend):
    tuning = "agent.gamma=0.9 agent.lr=0.02 agent.target_every=5 train.every=1 steps=1200"
    policy = load_policy(train(f"env=toys:OneState-v0 backend={backend} {tuning}"), "last")
    assert policy.q_values([1.0]).tolist() == pytest.approx([10, 10], abs=0.1)


def test_a_cut_is_stated_beside_the_return(cli):
    _, out, _ = cli(*TINY.split(), "env=toys:Endless-v0", "eval.episodes=2", "run_dir=run")
    cut = "(2 of 2 episodes cut at 30 steps)"
    assert f"Final return 30.00 (no interval) {cut}" in out
    assert RunFolder("run").read_summary()["best_cut"] == cut


@pytest.mark.parametrize("obs", [name for name in OBSERVATIONS if name != "sequence"])
def test_every_kind_of_observation(obs):
    run = train(
        "env=toys:Spaces-v0 num_envs=3 steps=600 agent.lr=0.02 agent.gamma=0",
        env_kwargs={"obs": obs},
    )
    policy = load_policy(run, "last")
    assert policy.observation_space == OBSERVATIONS[obs]
    policy.observation_space.seed(0)
    assert policy.act(policy.observation_space.sample()) == 7  # The reward is the action, 5 to 7.
    assert run.summary["updates"] == 110


@pytest.mark.parametrize("agent", ["auto", "td3", "ddpg"])
@pytest.mark.parametrize("obs", ["discrete", "channels_last"])
def test_asymmetric_continuous_actions(agent, obs):
    tuning = "agent.lr=0.01 agent.gamma=0 train.every=1"
    run = train(
        f"env=toys:Spaces-v0 agent={agent} {tuning}", env_kwargs={"obs": obs, "action": "box"}
    )
    assert run.summary["agent"] == ("sac" if agent == "auto" else agent)
    policy = load_policy(run)
    policy.observation_space.seed(0)
    action = policy.act(policy.observation_space.sample())
    assert action.shape == (1, 2)
    assert action[0, 1] > -1  # The reward is the sum, and this part ranges from -4 to 0.


@pytest.mark.parametrize(
    "replay", ["uniform", "rank", "lap", "relo", "rank replay.uniform_mix=0.2"]
)
@pytest.mark.parametrize("job", ["agent=dqn", "agent=rainbow", "env=Pendulum-v1"])
def test_every_scheme_with_every_agent(job, replay):
    curves = events(train(f"{job} replay={replay} steps=120 backend=torch").run_dir)
    last = {tag: points[-1][1] for tag, points in curves.items()}
    if replay == "relo":  # This early, the online network is seldom worse than its target.
        assert 0 <= last["train/td_error"] < 0.5 * last["train/loss"]
    else:
        assert (last["replay/mean_weight"] == 1) == (replay in ("uniform", "lap"))


def test_a_users_network_and_scheme():
    network = "network._target_=toys.Normalised +network.width=5"
    run = train(f"{network} replay._target_=toys.FirstSlotOnly +replay.slot=0 replay.capacity=400")
    assert load_policy(run).greedy.network[0].out_features == 5
    assert events(run.run_dir)["replay/sample_age"][-1][1] > 200


def test_runs_never_share_a_folder():
    assert len({RunFolder.under(Path("runs"), "ALE/Pong").path for _ in range(3)}) == 3


@pytest.mark.parametrize("name", ["my runs/実験 (1)", "a,b=[c] ${d}", "1e5"])
def test_folder_names_are_text(cli, name):
    typed = name.replace("${", "\\${")
    assert cli(*TINY.split(), f"run_dir={typed}")[0] == 0
    assert cli(f"resume={typed}", "steps=350")[0] == 0
    assert yaml.safe_load(Path(name, "config.yaml").read_text())["steps"] == 350
    assert per_dqn.train(resume=Path(name)).run_dir.samefile(name)


@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("obs", "step 150: .*observation"),
        ("reward", "step 150: .*reward"),
        ("huge", r"step 1[56]\d: the loss"),
    ],
)
def test_a_non_finite_value_stops_the_run_and_keeps_the_checkpoint(backend, fault, message):
    job = f"env=toys:OneState-v0 backend={backend} agent.loss=mse checkpoint.every=100"
    with pytest.raises(NonFiniteError, match=message):
        train(f"{job} normalize.values=false", env_kwargs={"fault": fault}, run_dir="run")
    assert final_state("run")["step"] == (100 if fault == "huge" else 149)
    assert all(weights.isfinite().all() for weights in load_policy("run", "last").parameters())


def test_the_users_own_exception_keeps_its_traceback(cli):
    with pytest.raises(ZeroDivisionError) as caught:
        cli(*TINY.split(), "env=toys:OneState-v0", "+env_kwargs.fault=raise")
    assert caught.traceback[-1].path.name == "toys.py"
