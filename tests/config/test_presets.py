import pytest
import yaml
from helpers import ROOT, composer, settings_for

from per_dqn.config.settings import flatten


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("seed=0", {"env": "CartPole-v1", "alpha": 0.6, "beta": 0.4, "replay.eps": 1e-5}),
        ("env=CartPole", {"env": "CartPole-v1", "agent.n_step": 15}),
        ("env=CartPole-v1 agent.n_step=2", {"agent.n_step": 2}),
        ("env=ale_py:ALE/Pong-v5", {"preprocess.frame_stack": 4, "agent.lr": 1e-4}),
        ("env=PongNoFrameskip-v4", {"preprocess.frame_stack": 4}),
        ("env=ALE/Pong-v5 +env_kwargs.obs_type=ram", {"preprocess.frame_stack": 1}),
        ("env=ALE/Pong-v5 replay=lap", {"alpha": 0.6, "agent.huber_delta": 0.01, "beta_end": 0}),
        ("env=Pendulum-v1 agent=td3 replay=lap", {"alpha": 0.4, "agent.loss": "huber"}),
        ("env=CliffWalking-v1", {"network.hidden": [64], "agent.epsilon_end": 0.3}),
        ("env=CliffWalking-v1 agent=rainbow", {"agent.epsilon_end": 0}),
        ("env=FrozenLake-v1", {"agent.n_step": 1, "agent.batch_size": 128}),
        ("env=Blackjack-v1", {"agent.n_step": 5, "network.dueling": True}),
        ("env=Blackjack-v1 network.dueling=false", {"network.dueling": False}),
        ("env=Blackjack-v1 network._target_=mine.Net", {"network.dueling": False}),
        ("env=ALE/Pong-v5", {"network.dueling": False, "agent.hold_zipf": None}),
        ("env=LunarLander-v3 replay=rank", {"alpha": 0.7}),
        ("env=MinAtar/Asterix-v1", {"agent.munchausen": True}),
        ("env=MinAtar/Asterix-v1 agent=rainbow", {"agent.munchausen": False}),
        ("replay=rank", {"alpha": 0.7, "beta": 0.5, "replay.eps": 0}),
        ("replay=rank alpha=0.2", {"alpha": 0.2}),
        ("env=Pendulum-v1", {"agent.name": "sac", "steps": 20_000}),
        ("env=MountainCarContinuous-v0 agent.temperature=2", {"agent.name": "sac"}),
        ("env=LunarLander-v3 +env_kwargs.continuous=true", {"agent.name": "sac"}),
        ("agent=rainbow", {"agent.v_max": None, "agent.epsilon_end": 0.3, "network.dueling": True}),
    ],
)
def test_how_presets_groups_and_overrides_combine(arguments, expected):
    found = flatten(settings_for(arguments).as_dict())
    assert {key: found[key] for key in expected} == expected


def test_presets_hold_nothing_that_depends_on_the_tasks_units():
    for path in ROOT.glob("configs/env/**/*.yaml"):
        keys = {key.rpartition(".")[2] for key in flatten(yaml.safe_load(path.read_text()))}
        assert not keys & {"huber_delta", "v_min", "v_max", "scale_by_bounds"}, path


def test_the_atari_100k_config():
    found = composer("atari100k").settings(["env=ALE/Amidar-v5"])
    assert (found.steps, found.alpha, found.agent.n_step, found.train.every) == (
        100_000,
        0.5,
        20,
        1,
    )
    assert (found.agent.name, found.atari.sticky_actions, found.agent.lr) == ("rainbow", 0, 1e-4)


@pytest.mark.parametrize(
    ("job", "steps"), [("seed=0", 200_000), ("steps=3e3", 3000), ("env=Acrobot-v1", 100_000)]
)
def test_a_preset_may_choose_its_own_length_for_apex(job, steps):
    assert composer(under_apex=True).settings([job]).steps == steps
    assert composer().settings([]).steps == 50_000


def test_configs_are_plain_values():
    assert [path for path in ROOT.glob("configs/**/*.yaml") if "${if" in path.read_text()] == []
