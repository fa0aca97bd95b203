import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import ROOT, TINY, settings_for, train

from per_dqn.config.validation import described_keys
from per_dqn.errors import SettingsError

REFUSALS = {
    "alpha=1.5": "alpha=1.5.*within 0 to 1",
    "alpha=nan": "alpha=nan",
    "alpha=0,6": "decimal point",
    "beta=-0.1": "beta",
    "agent.lr=inf": "agent.lr.*finite",
    "agent.gamma=2": "agent.gamma",
    "agent=rainbow agent.v_min=500": "v_min",
    "steps=0": "steps",
    "steps=1.5": "steps",
    "steps=true": "steps",
    "steps=${nothing}": "nothing",
    "seed=-1": "seed",
    "network.hidden=[64,0]": "network.hidden",
    "network.hidden=64": "network.hidden",
    "replay.eps=-1": "replay.eps",
    "replay.eps=null": "replay.eps",
    "aplha=0.5": "did you mean alpha",
    "+aplha=0.5": "did you mean alpha",
    "lr=0.1": "did you mean agent.lr",
    "+agent.gama=0.5": "did you mean agent.gamma",
    "+replay.capacty=5": "did you mean replay.capacity",
    "+network.hiden=[5]": "did you mean network.hidden",
    "agent.policy_delay=3": "does not apply to the chosen agent",
    "replay=rank replay.clip=1": "does not apply to the chosen replay",
    "replay=rank +replay.clip=1": "does not apply to the chosen replay",
    "learning_rate=0.1": "did you mean agent.lr",
    "buffer_size=10": "did you mean replay.capacity",
    "agent.exploration_fraction=0.1": "did you mean agent.epsilon_fraction",
    "policy_kwargs.net_arch=[8]": "did you mean network.hidden",
    "preprocess.scale_by_bounds=true": "unknown setting",
    "network.conv=[[100000,3,1],[100000,3,1]]": "network.conv.*limit.*4,096",
    "env=Pendulum-v1 agent.critics=99999": "agent.critics=99999: the limit is 100",
    "env_workers=999 num_envs=999": "env_workers=999: the limit is 256",
    "agent.target_every=9e18": "agent.target_every.*the limit is",
    "env=Pendulum-v1 memory=true": "memory is for DQN",
    "agent.munchausen=true agent.target_rule=a.B": "choose one",
    "replay.uniform_mix=0.6 replay.recent_mix=0.6": "add up to 1",
    "+env_kwargs.city={Köln:1}": "in quotes",
    "steps=???": "steps",
    "+env_kwargs.nope=1": "nope",
    "replay=ranked": "choose from auto, lap, proportional, rank",
    "agent=ppo": "choose from auto, ddpg",
    "backend=jax": "backend",
    "CartPole-v1": "KEY=VALUE",
    "--alpha 0.5": "--alpha",
    "env=": "env=",
    "env=Cartpole-v1": "did you mean CartPole-v1",
    "env=LunarLander-v2": "use env=LunarLander-v3",
    "env=ALE/Pnog-v5": "did you mean ALE/Pong-v5",
    "env=nowhere:Thing-v0": "no module nowhere",
    "agent=sac": "can't serve.*use agent=dqn",
    "env=Pendulum-v1 agent=dqn": "can't serve.*use agent=sac",
    "env=toys:Spaces-v0 +env_kwargs.action=tuple": "no agent serves.*Tuple",
    "env=toys:Spaces-v0 +env_kwargs.action=many agent.branches=false": "8,192 combinations.*4,096",
    "env=toys:Spaces-v0 +env_kwargs.action=largest": "unbounded.*bounded Box",
    "env=toys:Spaces-v0 +env_kwargs.action=unbounded": "bounded Box",
    "env=toys:Spaces-v0 +env_kwargs.obs=sequence": "does not flatten",
    "env=MinAtar/Breakout-v0 network.conv=[[8,11,1]]": "does not fit",
    "device=tpu": "device=tpu",
    "device=cuda:99": "device=cuda:99 can't be used",
    "replay.capacity=1e12": r"needs [\d,.]+ GB, .* but it has [\d,.]+ GB",
    "network.hidden=[1e6,1e6]": r"network.hidden.*needs [\d,.]+ GB",
    "train.precision=bfloat16": "image observations",
    "network._target_=toys.Missing": "can't be imported",
    "network._target_=toys.WrongSize": r"must map \(2, 4\) to \(2, 2\)",
    "network._target_=toys.PlainStack agent=rainbow": "no noisy layers",
    "replay._target_=toys.PlainStack": "Scheme",
    "agent.noisy=no": "true or false",
    "agent.v_max=1e39": "agent.v_max",
    "threads=1e10": "threads",
    "env=null": "env=NAME",
    "agent.kind=[1]": "agent",
    "~agent": "agent=NAME",
    "family=minatr": "follows from the environment",
    "atari.noop_max=3": "Atari",
    "network.conv=[[4,3,1]]": "for images",
    "env=Pendulum-v1 network.dueling=true": "dueling",
    "+env_kwargs.max_episode_steps=0": "max_episode_steps",
    "run_dir=" + "x" * 300: "too long",
    "resume=nowhere": "holds no run",
    "--config-name nothing": "nothing",
    "--config-dir nowhere": "not a folder",
}


@pytest.mark.parametrize(("arguments", "message"), REFUSALS.items(), ids=REFUSALS)
def test_a_bad_setting_gets_one_line_and_no_folder(cli, arguments, message):
    code, _, err = cli(*arguments.split())
    assert code == 2
    assert re.fullmatch(f"error: .*{message}.*\n", err)
    assert not list(Path().iterdir())


def test_a_used_run_dir_is_refused():
    train(run_dir="run")
    with pytest.raises(SettingsError, match="already holds a run"):
        train(run_dir="run")


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [
        ("LunarLander-v3", "Box2D", "box2d"),
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("MinAtar/Freeway-v0", "minatar.gym", "minatar"),
    ],
)
def test_a_missing_extra_gives_the_install_command(cli, monkeypatch, env, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(gym.registry, "MinAtar/Freeway-v0", raising=False)
    code, _, err = cli(f"env={env}")
    assert code == 2
    assert f"pip install 'per-dqn[{extra}]'" in err


def test_counts_in_any_notation():
    settings = settings_for("steps=1e5 replay.capacity=20_000 eval.every=2.5e3")
    assert (settings.steps, settings.replay.capacity, settings.eval.every) == (
        100_000,
        20_000,
        2500,
    )


def test_help_leads_with_the_usual_keys_and_explains_every_other(cli):
    text = cli("--help")[1]
    usual = re.findall(r"^  (\S+=\S+) ", text.partition("Options")[0], re.MULTILINE)
    assert {"alpha=1.0", "agent.lr=0.0015", "network.hidden=[128,128]"} < set(usual)
    assert len(usual) < 15
    keys = {key for env in ("CartPole", "Pendulum") for key in settings_for(f"env={env}").by_key()}
    keys = {key for key in keys if not key.endswith(("name", "kind", "env_factory"))}
    assert keys <= described_keys().keys()
    assert [key for key in keys if not re.search(f"^  {key}[= ]", text, re.MULTILINE)] == []


@pytest.mark.processes
def test_the_settings_stand_without_hydra_and_torch():
    code = (
        "import sys, per_dqn.config as c; c.Settings(); print({'hydra', 'torch'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"set()"


def test_one_bad_job_does_not_cost_the_sweep(cli):
    code, out, err = cli("-m", *TINY.split(), "alpha=0,6", "replay=bogus,rank", "run_dir=sweep")
    assert code == 1
    assert "alpha=6" in err
    assert "write 0.6" in err
    assert [path.parent.name for path in Path("sweep").glob("*/summary.json")] == [
        "001-alpha=0,replay=rank"
    ]
    assert "final return" in out


def test_an_environment_that_raises_as_it_is_made_does_not_cost_the_sweep(cli):
    code, _, err = cli("-m", *TINY.split(), "env=toys:Spaces-v0", "+env_kwargs.obs=nope,box")
    assert code == 1
    assert "KeyError: 'nope'" in err
    assert len(list(Path("runs").glob("*/*/summary.json"))) == 1
