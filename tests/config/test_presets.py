from pathlib import Path

import pytest
import yaml
from helpers import ROOT, settings_for

import per_dqn
from per_dqn.config import DQNSettings, SACSettings, Settings, TD3Settings
from per_dqn.config.application import Location
from per_dqn.config.settings import flatten
from per_dqn.run.migrate_settings import migrated_settings
from per_dqn.study.launch import Job


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("seed=0", {"env": "CartPole-v1", "alpha": 1, "beta": 1, "replay.halvings": 4}),
        ("replay=proportional", {"alpha": 0.6, "beta": 0.4, "replay.eps": 1e-5}),
        ("replay=relo", {"alpha": 0.6, "beta": 0.4, "replay.name": "relo", "replay.eps": 1e-5}),
        ("replay=reaper", {"alpha": 0.4, "beta": 0.4}),
        ("replay.clip=1 alpha=0.7", {"replay.name": "smoothed", "replay.clip": 1, "alpha": 0.7}),
        ("replay._target_=mine.Scheme", {"replay._target_": "mine.Scheme", "alpha": 0.6}),
        ("replay=smoothed replay._target_=per_dqn.replay.Rank", {"alpha": 1}),
        ("demos=any replay.halvings=2", {"replay.name": "smoothed"}),
        ("demos=any", {"replay.name": "proportional", "beta": 0.4}),
        ("demos=any replay=smoothed", {"replay.name": "smoothed"}),
        ("env=ALE/Pong-v5", {"replay.name": "proportional", "agent.advantage_learning": False}),
        ("env=CartPole", {"env": "CartPole-v1", "steps": 50_000}),
        ("env=CartPole-v1 agent.n_step=2", {"agent.n_step": 2}),
        ("env=ale_py:ALE/Pong-v5", {"preprocess.frame_stack": 4, "agent.lr": 1e-4}),
        ("env=PongNoFrameskip-v4", {"preprocess.frame_stack": 4}),
        ("env=ALE/Pong-v5 +env_kwargs.obs_type=ram", {"preprocess.frame_stack": 1}),
        ("env=ALE/Pong-v5 replay=lap", {"alpha": 0.4, "agent.huber_delta": 1, "beta_end": 0}),
        ("env=Pendulum-v1 agent=td3 replay=lap", {"alpha": 0.4, "agent.loss": "huber"}),
        ("env=CliffWalking-v1 agent=rainbow", {"agent.epsilon_end": 0}),
        ("env=FrozenLake-v1", {"eval.episodes": 1000}),
        ("env=Blackjack-v1", {"agent.n_step": "auto", "network.dueling": True}),
        ("env=Blackjack-v1 network.dueling=false", {"network.dueling": False}),
        ("env=Blackjack-v1 network._target_=mine.Net", {"network.dueling": False}),
        ("env=ALE/Pong-v5", {"network.dueling": False, "agent.hold_zipf": None}),
        ("env=LunarLander-v3 replay=rank", {"alpha": 0.7}),
        ("env=MinAtar/Asterix-v1", {"agent.munchausen": True}),
        ("env=MinAtar/Asterix-v1 agent=rainbow", {"agent.munchausen": False}),
        ("env=ALE/Pong-v5 agent=rainbow", {"agent.n_step": 3, "agent.epsilon_start": 0}),
        ("env=CartPole-v1 presets=false", {"agent.n_step": "auto", "steps": 100_000}),
        ("steps=1000", {"train.learning_starts": 500}),
        ("steps=1000 train.horizon=5000", {"train.learning_starts": 1000}),
        ("steps=1000 train.learning_starts=900", {"train.learning_starts": 900}),
        ("env=ALE/Pong-v5 steps=6000", {"train.learning_starts": 3000}),
        ("env=Blackjack-v1 agent.gamma=0.995", {"agent.gamma": 0.995}),
        ("env_kwargs.max_episode_steps=${agent.n_step}", {"env_kwargs.max_episode_steps": 5}),
        ("env=Blackjack-v1 alpha=${agent.gamma}", {"alpha": 0.995, "agent.gamma": "auto"}),
        ("env=Blackjack-v1 replay=lap", {"agent.gamma": "auto", "agent.n_step": "auto"}),
        ("replay=rank", {"alpha": 0.7, "beta": 0.5, "replay.eps": 0}),
        ("replay=rank alpha=0.2", {"alpha": 0.2}),
        ("env=Pendulum-v1", {"agent.name": "sac", "steps": 20_000}),
        ("env=MountainCarContinuous-v0 agent.temperature=2", {"agent.name": "sac"}),
        ("env=LunarLander-v3 +env_kwargs.continuous=true", {"agent.name": "sac"}),
        (
            "agent=rainbow",
            {"agent.v_max": "auto", "agent.epsilon_end": 0, "network.dueling": True},
        ),
    ],
)
def test_how_presets_groups_and_overrides_combine(arguments, expected):
    found = flatten(settings_for(arguments).as_dict())
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("job", "key"),
    [
        ("env=CartPole-v1", "steps"),
        ("env=MinAtar/Breakout-v1", "agent.n_step"),
        ("env=CartPole-v1 agent.noisy=true", "agent.epsilon_end"),
        ("env=MinAtar/Breakout-v1", "train.every"),
        ("env=Taxi explore=deep steps=400", "train.learning_starts"),
        ("env=Taxi explore=deep", "train.learning_starts"),
        ("env=Pendulum-v1", "train.every"),
        ("env=ALE/Pong-v5", "network.layer_norm"),
        ("env=ALE/Pong-v5", "preprocess.frame_stack"),
        ("env=ALE/Pong-v5", "agent.v_max"),
        ("env=Acrobot-v1 replay=rank", "alpha"),
        ("env=Acrobot-v1 replay=lap", "replay.kappa"),
    ],
)
def test_auto_gives_what_leaving_the_key_out_would_without_a_preset(job, key):
    found, plain = (settings_for(f"{job} {x}").by_key() for x in (f"{key}=auto", "presets=false"))
    assert found[key] == plain[key]


def test_null_is_read_as_auto_only_where_it_can_mean_nothing_else():
    found = settings_for("threads=null action_mask=null agent.lr_end=null")
    assert (found.threads, found.action_mask, found.agent.lr_end) == ("auto", "auto", None)


@pytest.mark.parametrize("file", ["mine.yaml", "env/Taxi-v4.yaml"])
def test_a_value_in_any_file_of_the_users_is_obeyed(file):
    Path("env").mkdir()
    Path("mine.yaml").write_text("defaults: [train, _self_]\n")
    with Path(file).open("a") as lines:
        lines.write("train: {learning_starts: 700}\nagent: {epsilon_end: 0.4}")
    found = Job.compose(["env=Taxi", "steps=100"], {}, Location.of("mine", ".")).settings
    assert found.train.learning_starts == 700
    assert found.agent.model_fields_set & {*found.agent.exploring} == {"epsilon_end"}


@pytest.mark.parametrize("scheme", ["proportional", "eps: 0.1", "defaults: [proportional@replay]"])
def test_other_schemes_begin_from_the_papers_values_and_a_preset_changes_those(scheme):
    for folder in "env", "replay":
        Path(folder).mkdir()
    Path("mine.yaml").write_text("defaults: [train, _self_]\n")
    Path("env/Taxi-v4.yaml").write_text("# @package _global_\nalpha: 0.3")
    Path("replay/own.yaml").write_text("# @package _global_\n" * ("@" in scheme) + scheme)
    typed = ["env=Taxi", f"replay={'own' if ':' in scheme else scheme}"]
    found = Job.compose(typed, {}, Location.of("mine", ".")).settings
    assert (found.replay.name, found.alpha, found.beta) == ("proportional", 0.3, 0.4)


def test_no_environments_preset_changes_how_it_is_learned():
    for path in ROOT.glob("configs/env/**/*.yaml"):
        assert yaml.safe_load(path.read_text()).keys() <= {"tuned_for", "steps", "eval"}, path


def test_the_atari_100k_config():
    found = settings_for("env=ALE/Amidar-v5", "atari100k")
    assert (found.steps, found.alpha, found.agent.n_step, found.train.every) == (
        100_000,
        0.5,
        20,
        1,
    )
    assert (found.agent.name, found.atari.sticky_actions, found.agent.lr) == ("rainbow", 0, 1e-4)


@pytest.mark.parametrize(
    ("written", "typed", "rule"),
    [
        ("{}", "", "munchausen"),
        ("{}", "agent.double=true", "double"),
        ("{}", "agent.double=false", "max"),
        ("{}", "agent.munchausen=false", "double"),
        ("{}", "agent.target_rule=mine.Rule", "own"),
        ("{}", "agent=rainbow", "double"),
        ("{}", "agent=rainbow agent.munchausen=true", "munchausen"),
        ("{double: true}", "", "double"),
        ("{target_rule: mine.Rule}", "", "own"),
        ("{target_rule: mine.Rule}", "agent.munchausen=true", "munchausen"),
        ("{munchausen: true}", "agent.double=true", "double"),
    ],
)
def test_the_users_choice_of_target_rule_beats_the_presets(written, typed, rule):
    Path("mine.yaml").write_text(
        f"defaults: [train, _self_]\nenv: MinAtar/Asterix-v1\nagent: {written}"
    )
    assert Job.compose(typed.split(), {}, Location.of("mine", ".")).settings.agent.rule == rule


def test_the_paper_config_is_the_same_on_every_environment():
    cartpole, taxi, pong = (
        settings_for(f"env={env}", "paper") for env in ("CartPole-v1", "Taxi", "ALE/Pong-v5")
    )
    assert cartpole.differences(taxi).keys() == {"env"}
    screens = {"env", "preprocess.frame_stack", "preprocess.clip_rewards"}
    assert cartpole.differences(pong).keys() == screens
    agent = cartpole.agent
    assert (agent.rule, agent.n_step, agent.loss, agent.huber_delta) == ("double", 1, "huber", 1)
    assert (cartpole.alpha, cartpole.beta, cartpole.beta_end) == (0.6, 0.4, 1)
    assert (agent.hold_zipf, agent.gamma) == (None, 0.99)
    switches = {key for key, value in cartpole.by_key().items() if value is True}
    assert switches - {"replay.provenance", "replayable"} == {"agent.double"}  # No update differs.


@pytest.mark.parametrize(
    ("env", "agent"),
    [("Acrobot-v1", DQNSettings), ("Pendulum-v1", SACSettings), ("Pendulum-v1", TD3Settings)],
)
def test_settings_built_by_hand_have_the_command_lines_defaults(env, agent):
    by_hand = Settings(env=env, steps=600, agent=agent(lr=0.5))
    typed = f"env={env} steps=600 agent={agent().name} agent.lr=0.5 presets=false"
    left_to_the_scheme = {"replay.eps", "replay.clip", "replay.halvings"}
    assert by_hand.differences(settings_for(typed)).keys() == left_to_the_scheme


def test_an_old_atari_run_keeps_its_limit_in_frames():
    old = {"env": "ALE/Pong-v5", "env_kwargs": {"max_episode_steps": 400}}
    assert migrated_settings(old)["env_kwargs"] == {"max_num_frames_per_episode": 400}
    assert migrated_settings(old | {"env": "Taxi-v4"})["env_kwargs"] == old["env_kwargs"]


@pytest.mark.learning
def test_the_paper_config_ends_with_cartpole_solved_on_most_seeds():
    job = {"config_name": "paper", "env": "CartPole-v1", "eval": {"every": 20_000}, "quiet": True}
    runs = [per_dqn.train(**job, seed=seed) for seed in range(200, 210)]  # It was tuned on 0 to 9.
    returns = [run.final_return for run in runs]
    print(returns)
    assert sum(value >= 475 for value in returns) >= 7, returns
