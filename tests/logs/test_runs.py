"""A run on a log is an ordinary run, and its verdict is that of a task worked by hand."""

import csv
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import stored_column
from helpers import train as train_online

import per_dqn
from per_dqn.errors import SettingsError
from per_dqn.inference.export import export
from per_dqn.judge import Finding
from per_dqn.logs import estimate, verdict
from per_dqn.logs.fitted_q import Predictions, Sample
from per_dqn.run.folder import RunFolder

pytestmark = pytest.mark.extras

TINY = "steps=40 network.hidden=[8] agent.batch_size=8 backend=torch log.every=10"


@pytest.fixture(autouse=True)
def _brief_evaluator(monkeypatch):
    monkeypatch.setattr(estimate, "_UPDATES", 25)


def train(overrides="", **settings):
    return per_dqn.train(f"{TINY} {overrides}".split(), quiet=True, **settings)


def write(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header.split(), *rows])
    return path


def shop(episodes=40):
    """For three days, an umbrella pays 1 in the rain and costs 1 in the sun.

    So the best policy returns 1.5, and the logged rule, which tosses a coin, 0.
    """
    rng, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        for day in range(3):
            rains, takes = rng.random() < 0.5, rng.random() < 0.5
            gain = takes * (1 if rains else -1) + rng.normal(0, 0.1)
            sky, move = ["sun", "rain"][rains], ["none", "umbrella"][takes]
            rows.append([episode, day, sky, move, gain, day == 2])
    return write("shop log.csv", "episode day sky action reward terminated", rows)


def played(env_id, episodes=3):
    env, rows = gym.make(env_id, max_episode_steps=12), []
    env.action_space.seed(0)
    for episode in range(episodes):
        obs, over = env.reset(seed=episode)[0], False
        while not over:
            action = env.action_space.sample()
            before, (obs, reward, ended, cut, _) = obs, env.step(action)
            rows.append([episode, *before, np.ravel(action)[0], reward, ended])
            over = ended or cut
    names = " ".join(f"x{n}" for n in range(len(obs)))
    return write("played.csv", f"episode {names} action reward terminated", rows)


def test_the_verdict_and_the_policy_are_those_worked_by_hand(monkeypatch):
    monkeypatch.setattr(estimate, "_UPDATES", 500)
    run = per_dqn.train("steps=600", "backend=torch", data=shop(400), quiet=True)
    found, policy = run.summary["estimate"], per_dqn.load_policy(run)
    assert (found["verdict"], found["discounted"], found["coverage"]) == ("better", False, 1)
    assert found["logged_return"] == pytest.approx(0, abs=0.15)
    assert found["estimated_return"] == pytest.approx(1.5, abs=0.25)
    assert found["interval"][0] < 1.5 < found["interval"][1]
    assert policy.act({"sky": "Rain", "day": 1, "other": None}) == "umbrella"
    assert policy.act([[0, "sun"], [2, "rain"]]).tolist() == ["none", "umbrella"]
    table = pd.read_csv("shop log.csv")
    assert ((policy.act(table) == "umbrella") == (table["sky"] == "rain")).all()
    with pytest.raises(ValueError, match=r"sky is 'snow', and not \['rain', 'sun'\]"):
        policy.act([0, "snow"])
    assert {each["key"]: each["value"] for each in run.summary["decisions"]}["agent.gamma"] == 1
    assert len(stored_column(run, "reward")) == 3 * (400 - found["held_out_episodes"])


def test_an_ending_at_a_fixed_length_is_not_taken_for_chance(monkeypatch):
    """With no clock among the columns, that would end a fifth of the steps, and cut each value."""
    monkeypatch.setattr(estimate, "_UPDATES", 500)
    rows = [[n // 5, 0, n % 2, 1 + n % 2, n % 5 == 4] for n in range(400)]
    found = train(data=write("log.csv", "episode x action reward terminated", rows))
    assert found.summary["estimate"]["recovered_return"] == pytest.approx(7.5, abs=0.3)


def test_a_gain_is_corrected_by_the_errors_where_the_log_agrees():
    blank = Sample(*[None] * 9)
    sample = blank._replace(reward=np.array([1.0, 1.0]), agreement=np.array([1.0, 0.0]))
    taken, chosen, after, agreement = np.array([[5, 4], [5, 6], [4.5, 2], [0.25, 0.25]])
    found = estimate.gains(sample, Predictions(taken, chosen, after, None, agreement))
    assert found.tolist() == [0 + (4 - 1) * 0.5, 2 + (0 - 1) * -1]


def test_evaluators_that_disagree_widen_the_interval():
    gains = np.random.default_rng(0).normal(5, 1, 50)
    low, high = estimate.judged_together(gains[None]).interval
    found = estimate.judged_together(gains + np.array([[-6], [1], [2], [3]]))
    assert found.mean == pytest.approx(gains.mean())
    assert found.interval == pytest.approx((low - 6, high + 3))
    assert low > 0 == found.sign


@pytest.mark.parametrize(
    ("gain", "miss", "coverage", "agreement", "word", "reason"),
    [
        ((2, (1, 3)), (0.5, (0.4, 0.6)), 1, 0.5, "better", "above 0"),
        ((-2, (-3, -1)), (3, (-1, 7)), 1, 0.5, "worse", "below 0"),
        ((2, (-1, 5)), (0, (-1, 1)), 1, 0.5, "inconclusive", "Log more episodes"),
        ((2, (1, 3)), (0, (-1, 1)), 0.6, 0.5, "inconclusive", "covers only 60%"),
        ((2, (1, 3)), (0, (-1, 1)), 1, 0.99, "inconclusive", "does what the logged rule did"),
        ((2, (1, 3)), (-3, (-4, -2)), 1, 0.5, "inconclusive", "misses the log's own return"),
    ],
)
def test_a_verdict_needs_each_check(gain, miss, coverage, agreement, word, reason):
    found = verdict.decide(Finding(*gain), Finding(*miss), coverage, agreement)
    assert found[0] == word
    assert reason in found[1]


def test_the_command_says_how_it_read_the_log(cli):
    Path("log.csv").write_text(Path(shop(5)).read_text().replace("action,reward", "Move,Gain"))
    columns = "columns.action=move columns.reward=Gain columns.observation=[sky]"
    code, out, err = cli("data=log.csv", *f"{columns} {TINY}".split())
    assert code == 0, err
    assert "Observation: 'sky' as one of ['rain', 'sun']" in out
    assert "not used: 'day'" in out
    assert "Verdict: inconclusive. There are too few episodes" in out


class Interrupt(per_dqn.Callback):
    def on_log(self, step, values):
        if step == 20:
            raise KeyboardInterrupt


def test_a_resumed_run_ends_as_an_unbroken_one_and_needs_the_same_log():
    table = pd.read_csv(shop())
    whole = train(data="shop log.csv")
    with pytest.raises(KeyboardInterrupt):
        train(data=table, run_dir="broken", callbacks=[Interrupt()])
    with pytest.raises(SettingsError, match="pass that again"):
        per_dqn.train(resume="broken", quiet=True)
    with pytest.raises(SettingsError, match="has changed since"):
        per_dqn.train(resume="broken", data=table[3:], quiet=True)
    resumed = per_dqn.train(resume="broken", data=table, quiet=True)
    for key in "estimate", "decisions":
        assert resumed.summary[key] == whole.summary[key]


def test_the_export_takes_the_columns_and_names_the_actions():
    run = train(data=shop(5))
    assert export(run, "policy.onnx") == ["day", "sky"]
    session, policy = onnxruntime.InferenceSession("policy.onnx"), per_dqn.load_policy(run)
    action, _, values = session.run(None, {"day": np.array([0.0, 2]), "sky": np.array([1, 0])})
    labels, rows = session.get_modelmeta().custom_metadata_map["actions"], [[0, "sun"], [2, "rain"]]
    assert [json.loads(labels)[n] for n in action] == policy.act(rows).tolist()
    np.testing.assert_allclose(values, policy.q_values(rows), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("env", "agent"), [("CartPole-v1", "dqn"), ("Pendulum-v1", "td3")])
def test_an_environment_goes_on_from_a_log(env, agent):
    run = train(data=played(env, 4))
    assert (run.summary["agent"], run.summary["replay"]) == (agent, "smoothed")
    assert RunFolder(run).read_settings().by_key()["replay.halvings"] == 0
    tuned = train_online(f"env={env} steps=30 agent.lr=0", init_from=run)
    rows = np.random.default_rng(0).normal(size=(20, 3 + (agent == "dqn")))
    before, after = (per_dqn.load_policy(each).act(rows) for each in (run, tuned))
    np.testing.assert_array_equal(before, after)
    assert per_dqn.train(resume=tuned, steps=40, quiet=True).summary["steps"] == 40
    assert train(data="played.csv", init_from=run).summary["updates"] == 40
    assert per_dqn.evaluate(run, env=env, episodes=1)


def test_no_verdict_rests_on_what_init_from_has_learned():
    table = pd.read_csv(played("CartPole-v1", 50))

    def on(first, end, **settings):
        table[table.episode.between(first, end - 1)].to_csv("part.csv", index=False)
        return train(data="part.csv", **settings)

    short, judged = on(0, 39), on(0, 40)
    by_way_of_a_simulator = train_online("steps=1", init_from=short)
    for first, source in (0, short), (0, by_way_of_a_simulator), (1, judged):
        with pytest.raises(SettingsError, match=r"has learned from \d+% of the steps"):
            on(first, 50, init_from=source)
    assert on(0, 50, init_from=judged).summary["estimate"]["difference"] is not None
    assert train(data=shop(80), init_from=train(data=shop(40)))  # Its few states recur.


def test_with_an_environment_the_log_is_the_first_experience():
    table = pd.read_csv(played("CartPole-v1"))
    run = train_online("env=CartPole-v1 steps=60", data="played.csv")
    assert run.summary["estimate"] is None
    np.testing.assert_allclose(stored_column(run, "obs")[:5], table.iloc[:5, 1:5], rtol=1e-6)
    assert len(stored_column(run, "obs")) > 60 + 20
    with pytest.raises(SettingsError, match="observations of 6 numbers, and this has 4"):
        train_online("env=Acrobot-v1", data="played.csv")


def test_a_minari_dataset_keeps_its_spaces():
    recorded = per_dqn.evaluate(train_online("steps=10"), episodes=2, record="./dataset")
    run = train(data="dataset")
    assert run.summary["estimate"]["logged_return"] == pytest.approx(recorded.policy.mean)
    assert per_dqn.load_policy(run).observation_space.shape == (4,)


class Pays(gym.Env):
    """One step, which pays the action."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, dtype="float32"):
        is_box = dtype != "discrete"
        self.action_space = Box(0, 1000, (1,), np.dtype(dtype).type) if is_box else Discrete(1001)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(np.sum(action)), True, False, {}


@pytest.mark.parametrize(("asked", "paid"), [(700, 700), (5000, 1000)])
def test_a_rule_is_held_to_the_environments_range_and_not_to_the_logs(asked, paid):
    rows = [[0, n + 0.5, n, 1] for n in range(40)]
    run = train("steps=1", data=write("log.csv", "x action reward terminated", rows))
    found = per_dqn.evaluate(run, env=Pays, episodes=1, rule=lambda obs: [asked])
    assert found.baselines["rule"].mean == paid


def test_many_whole_numbers_are_answered_with_whole_numbers():
    rows = [[0, 3 * n, n, 1] for n in range(300)]
    run = train("steps=1", data=write("log.csv", "x action reward terminated", rows))
    (action,) = per_dqn.load_policy(run).act([0])
    assert (action.dtype, run.summary["agent"]) == (np.int64, "td3")
    np.testing.assert_allclose(stored_column(run, "action")[0], (2 * 3 + 1) / 898 - 1, 1e-6)
    for dtype in "discrete", "int32", "float32":
        given = {"env": Pays, "env_kwargs": {"dtype": dtype}, "rule": lambda obs: 950}
        found = per_dqn.evaluate(run, episodes=1, **given)
        assert (found.policy.mean, found.baselines["rule"].mean) == (action, 950)
    with pytest.raises(SettingsError, match="add agent=td3"):
        train_online("steps=1 agent=sac", env=Pays, init_from=run)


def test_a_minari_dataset_of_whole_numbers_serves_either_agent():
    source = train_online("steps=10", env=Pays, env_kwargs={"dtype": "int64"})
    per_dqn.evaluate(source, episodes=40, record="./dataset")
    for asked, agent in ("auto", "td3"), ("dqn", "dqn"):
        run = train(f"steps=1 agent={asked}", data="dataset")
        assert (run.summary["agent"], run.summary["estimate"]["horizon"]) == (agent, 1)
        assert per_dqn.load_policy(run).act(np.zeros(1)).dtype == np.int64


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent.n_step=3", "agent.n_step=3 can't apply to a run on a log alone"),
        ("agent=td3", "can't serve"),
        ("replay.capacity=5", "make room"),
        ("columns.observation=[day,reward]", "is the reward"),
        ("columns.action=day columns.reward=day", "can't be in columns.action"),
        ("agent=sac columns.action=day", "use agent=td3"),
        ("data=lost.csv", "no such file"),
    ],
)
def test_what_a_log_cannot_serve_is_refused(overrides, message):
    Path(shop(5)).rename("log.csv")
    with pytest.raises(SettingsError, match=message):
        train(f"data=log.csv {overrides}" if "data=" not in overrides else overrides)
    assert not Path("runs").exists()
