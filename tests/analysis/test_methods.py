import collections
import re
from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from helpers import TINY
from hypothesis import given
from hypothesis import strategies as st

import per_dqn
from per_dqn.agents import DQN
from per_dqn.analysis import report
from per_dqn.config.application import Location
from per_dqn.errors import SettingsError
from per_dqn.replay import Uniform
from per_dqn.run.folder import RunFolder
from per_dqn.study.arms import Plan
from per_dqn.study.comparing import _shared
from per_dqn.study.methods import read_methods

pytestmark = pytest.mark.extras

HERE = "hydra/launcher=basic", *TINY.split(), "steps=60"
ODD = "=Mine, a/../β <b> & 5%"


@pytest.fixture(autouse=True)
def _without_figures(monkeypatch):
    monkeypatch.setattr(report, "FIGURES", [])


def planned(methods, *overrides, tune=(), **keywords):
    """Each arm's candidates' settings, with nothing trained."""
    plan = Plan(_shared(overrides, keywords, tune)[0], read_methods(methods), 1, 1, Location())
    return {arm.label: [each.job.settings for each in arm.candidates] for arm in plan.arms}


def test_each_method_has_its_own_class_and_grid_and_keeps_its_runs_when_another_is_added():
    built = collections.deque()  # A list would count as a part of the classes, which capture it.

    def agent(tag):  # Both classes have one name.
        class Mine(DQN):
            def __init__(self, settings, task, device, strength=0):
                super().__init__(settings, task, device)
                built.append((tag, strength))

        return Mine

    methods = {
        "First": {"agent": agent("a")},
        "first": {"agent._target_": agent("b")},
        ODD: {"agent": agent("c"), "tune": {"agent": {"strength": [1, 2]}}},
    }
    options = {"seeds": 1, "tune_seeds": 1, "output": "out", "quiet": True}
    found = per_dqn.compare(*HERE, methods=methods, **options)
    best = found.summary["agent.strength"].iloc[-1]
    assert [*built] == [("c", 1), ("c", 2), ("a", 0), ("b", 0), ("c", best)]
    budgets = found.summary[["arm", "tuning_candidates", "tuning_runs", "tuning_steps"]]
    assert budgets.values.tolist() == [["First", 0, 0, 0], ["first", 0, 0, 0], [ODD, 2, 2, 120]]
    for text in repr(found), Path("out/report.html").read_text("utf-8"):
        assert "2 candidates, 2 runs, 120 steps" in text
        assert "budgets differ" in text
    assert "none for First; none for first; 2 for =Mine" in Path("out/summary.tex").read_text()
    assert len({path.name.lower() for path in Path("out/runs").iterdir()}) == 3

    built.clear()
    methods = {"First": methods["First"], "New": {"agent": agent("d")}, "first": methods["first"]}
    Path("out/decisions.csv").write_text("the user's")
    assert per_dqn.compare(*HERE, methods=methods, force=True, **options).failed == 0
    assert [Path("out", name).exists() for name in ("tuning.csv", "decisions.csv")] == [False, True]
    assert [*built] == [("d", 0)]


def test_a_file_of_methods_over_two_tasks(cli, monkeypatch):
    monkeypatch.setenv("SIZE", "7")
    Path("my methods.yml").write_text(
        "Plain:\nv1.5:\n  replay: uniform\n  replay.capacity: ${steps}\n  "
        "agent: {lr: 2e-3, gamma: 0.9}\n"
        "  env_kwargs:\n    max_episode_steps: ${oc.decode:${oc.env:SIZE}}\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    options = "env=CartPole-v1,MountainCar-v0", "--seeds=1", "--output=out"
    code, out, err = cli(*HERE, *options, "--methods", "my methods.yml", command="compare")
    assert (code, "Over 2 tasks" in out) == (0, True), err
    assert re.search(r"agent.gamma=0.995 +Plain \(1 of 1 seeds\)", out)
    assert re.search(r"agent.gamma=0.9 +v1.5 \(given\)", out)
    folder = RunFolder(next(Path("out/runs").glob("v1.5-*/*MountainCar*/seed-0")))
    settings = folder.read_settings()
    assert (settings.replay.name, settings.replay.capacity) == ("uniform", 60)
    assert (settings.agent.lr, folder.read_summary()["final_return"]) == (0.002, -7)
    assert len(list(Path("out").glob("aggregate.*"))) == 4


def test_what_a_method_sets_or_tunes_beats_what_is_shared():
    methods = {
        "shared": {"replay": {}},
        "own": {"replay": "rank", "alpha": 0.1, "agent": {"lr": 0.5}, "tune": "agent.tau=0.1,0.2"},
        "paper": {"config_name": "paper", "tune": {"agent.lr": [0.7, 0.8]}},
    }
    shared = {"replay": Uniform, "agent": {"tau": 0.9}, "tune": ["agent.lr=1,2"]}
    found = planned(methods, "alpha=0.3", **shared)
    assert {
        name: [(s.replay.target.split(".")[-1], s.alpha, s.agent.lr, s.agent.tau) for s in each]
        for name, each in found.items()
    } == {
        "shared": [("Uniform", 0.3, 1, 0.9), ("Uniform", 0.3, 2, 0.9)],
        "own": [("Rank", 0.1, 0.5, 0.1), ("Rank", 0.1, 0.5, 0.2)],
        "paper": [("Uniform", 0.3, 0.7, 0.9), ("Uniform", 0.3, 0.8, 0.9)],
    }
    assert [each[0].normalize.values for each in found.values()] == [True, True, False]
    [[settings]] = planned({"A": {"replay": Uniform}}, "replay=lap").values()
    assert not settings.replay.options  # LAP's kappa would be refused.
    assert list(planned({"A": {}, "B": {}}, beta=[0, 1])) == [
        *("A beta=0", "B beta=0", "A beta=1", "B beta=1")
    ]


def test_a_methods_secret_is_in_no_file_of_the_report():
    methods = {"A": {}, "B": {"env_kwargs.api_key": "hunter2hunter2"}}

    def env(api_key=None):
        return gym.make("CartPole-v1")

    found = per_dqn.compare(*HERE, env=env, methods=methods, seeds=1, quiet=True)
    assert (found.failed, "env_kwargs.api_key=<hidden" in repr(found)) == (0, True)
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert not any(b"hunter2" in str(path).encode() + path.read_bytes() for path in files)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "m.yaml can't be read"),
        ("", "must give each method's name"),
        ("- A", "KEY: VALUE"),
        ("A: {}\nA: {alpha: 0}", "duplicate key A"),
        ("1.10: {}", "put 1.1 in quotes"),
        ("null: {}", "m.yaml: Incompatible key"),
        ('"a\\nb": {}', "one line of text"),
        ("A:\n  alpha:0.5", "method A: its settings must be a mapping"),
        ("A: {memory: no}", "line 1: YAML would misread no"),
        ("A: {}\nB: {agent.lrr: 1}", "method B: unknown setting agent.lrr"),
        ("A: {agent._target_: nowhere.Mine}", "method A: agent._target_=nowhere.Mine can't be"),
        ("A: {network._target_: toys.Normalised, tune: {network.k: [1, 2]}}", "setting network.k"),
        ("A: {network.encoder: nowhere.Mine}", "method A: network.encoder._target_=nowhere"),
        ("A: {env: Acrobot-v1}", "env is the same for all"),
        ("A: {seed: 1}", "seed is the same for all"),
        ("A: {beta: 1}", "beta is swept for all"),
        ("A: {alpha: 1, tune: {alpha: [0, 1]}}", "method A: alpha is tuned"),
        ("A: {tune: {alpha: 0.5}}", "needs a list of values"),
        ("A: {tune: [{alpha: [0, 1]}]}", "tune takes each key"),
        ("A: {tune: {steps: [1, 2]}}", "can't be tuned"),
        ("A: {tune: 'agent.n_step=range(1, 3000)'}", "10,000 jobs"),
    ],
)
def test_a_bad_file_is_refused_before_any_run(cli, text, cause):
    if text is not None:
        Path("m.yaml").write_text(text)
    code, _, err = cli("beta=0,1", "--methods=m.yaml", command="compare")
    assert (code, err.count("\n")) == (2, 1)
    assert cause in err
    assert not Path("runs").exists()


@given(
    st.lists(
        st.text("aü方=,./\\:#'\" ${}<&-1", min_size=1).filter(str.strip), min_size=1, unique=True
    )
)
def test_any_names_come_back_from_a_file(names):
    text = yaml.safe_dump(
        dict.fromkeys(names), default_style='"', allow_unicode=True, sort_keys=False
    )
    Path("m.yaml").write_text(text, encoding="utf-8")
    assert [method.name for method in read_methods("m.yaml")] == names


def test_methods_and_folders_do_not_mix():
    with pytest.raises(SettingsError, match="not both"):
        per_dqn.compare("runs", methods={"A": {}})
