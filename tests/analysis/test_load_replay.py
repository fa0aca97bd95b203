"""The table is held against a diary that the environment keeps of its own steps."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from helpers import ROOT, train

import per_dqn
from per_dqn.analysis import replay_draws
from per_dqn.analysis.replay_draws import Draws
from per_dqn.analysis.replay_report import write_report
from per_dqn.replay import Uniform

IMAGE = spaces.Box(0, 255, (40, 36, 3), np.uint8)
MARKUP = "<b>$x^$"
SPACES = {
    "far from 0": spaces.Box(1e9, 1e9 + 1, (2,), np.float64),
    "parts": spaces.Dict(
        {
            MARKUP: spaces.Box(-5, 5, (2, 2), np.int16),
            "kind": spaces.Discrete(4, start=-1),
            "pair": spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
        }
    ),
    "image": IMAGE,
    "mixed": spaces.Dict({"camera": IMAGE, "speed": spaces.Box(-1, 1, (1,))}),
}
FAST = "backend=torch train.every=10 train.learning_starts=20 eval.max_steps=7"


class Diarist(gym.Env):
    """Episodes last 7 steps, and every other one terminates. A step pays its place in them."""

    diaries: ClassVar[list] = []

    def __init__(self, kind="far from 0", continuous=False):
        self.observation_space = SPACES[kind]
        self.action_space = spaces.Box(2, 6, (2,)) if continuous else spaces.Discrete(3, start=5)
        self.diary, self.episodes = [], 0
        self.diaries.append(self.diary)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.obs = 0, self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        self.diary.append((self.obs, action))
        self.place, self.obs = self.place + 1, self.observation_space.sample()
        self.episodes += (over := self.place == 7)
        return self.obs, float(self.place), over and self.episodes % 2 == 1, over, {}


def diary_and_run(overrides, **env_kwargs):
    Diarist.diaries.clear()
    run = train(f"{FAST} {overrides}", env=Diarist, env_kwargs=env_kwargs)
    return max(Diarist.diaries, key=len)[: run.summary["steps"]], run


def test_each_row_tells_its_step_and_what_its_reward_sums():
    returns = "agent.n_step=3 agent.gamma=0.5 agent.cut_returns=false"
    diary, run = diary_and_run(f"steps=70 replay.capacity=50 alpha=0.6 {returns}")
    table = per_dqn.load_replay(run)
    steps = np.arange(21, 71)
    place = (steps - 1) % 7 + 1
    summed = np.minimum(3, 8 - place)
    assert table["step"].tolist() == steps.tolist()
    assert table["episode"].tolist() == ((steps - 1) // 7).tolist()
    assert table["episode_step"].tolist() == place.tolist()
    assert table["rewards_summed"].tolist() == summed.tolist()
    sums = [sum((p + i) / 2**i for i in range(k)) for p, k in zip(place, summed, strict=True)]
    assert table["reward"].tolist() == sums
    assert table["terminated"].tolist() == ((place >= 5) & (table["episode"] % 2 == 0)).tolist()
    assert table["action"].tolist() == [action for _, action in diary[20:]]
    expected = [obs for obs, _ in diary[20:]]
    np.testing.assert_allclose(table[["obs[0]", "obs[1]"]], expected, rtol=0, atol=1e-6)
    assert "up to 3 steps" in table.attrs["reward"]
    masses = table["priority"] ** 0.6
    np.testing.assert_allclose(table["probability"], masses / masses.sum())


def test_parts_and_continuous_actions_come_back_as_the_environment_had_them():
    diary, run = diary_and_run("steps=42", kind="parts", continuous=True)
    table = per_dqn.load_replay(run)
    assert table[f"obs.{MARKUP}[1,0]"].tolist() == [obs[MARKUP][1, 0] for obs, _ in diary]
    assert table["obs.kind"].tolist() == [obs["kind"] for obs, _ in diary]
    assert table["obs.pair.0[1]"].tolist() == [obs["pair"][0][1] for obs, _ in diary]
    assert table["obs.pair.1[0]"].tolist() == [obs["pair"][1][0] for obs, _ in diary]
    np.testing.assert_array_equal(np.stack(table["action"]), [action for _, action in diary])
    page = write_report(run).read_text("utf-8")
    assert MARKUP not in page


@pytest.mark.parametrize(("kind", "column"), [("image", "obs"), ("mixed", "obs.camera")])
def test_images_come_on_request(kind, column):
    diary, run = diary_and_run("steps=35 network.conv=[[2,4,4]]", kind=kind)
    assert column not in per_dqn.load_replay(run)
    table = per_dqn.load_replay(run, images=True)
    expected = [obs if kind == "image" else obs["camera"] for obs, _ in diary]
    np.testing.assert_array_equal(np.stack(table[column]), expected, strict=True)
    if kind == "mixed":
        assert table["obs.speed[0]"].tolist() == [obs["speed"][0] for obs, _ in diary]
        assert "The mean image of uniform draws" in write_report(run).read_text("utf-8")


def test_every_draw_is_counted_and_a_resumed_run_counts_the_same():
    options = "backend=torch train.horizon=120 train.every=5 num_envs=2"
    whole = train(f"{options} steps=120")
    half = train(f"{options} steps=80")
    table = per_dqn.load_replay(whole)
    assert table["draws"].sum() == whole.summary["updates"] * 8 > 0
    resumed = per_dqn.load_replay(per_dqn.train(resume=half.run_dir, steps=120, quiet=True))
    assert resumed.equals(table)


@pytest.mark.parametrize("capacity", [150, 1000])
def test_uniform_replay_gets_the_draws_that_are_expected_of_it(capacity):
    options = "backend=torch replay=uniform train.every=4 agent.batch_size=512 agent.n_step=1"
    table = per_dqn.load_replay(train(f"{options} replay.capacity={capacity}"))
    thirds = table.groupby(np.arange(len(table)) * 3 // len(table))
    sums = thirds[["draws", "uniform_draws"]].sum()
    np.testing.assert_allclose(sums["draws"], sums["uniform_draws"], rtol=0.08)


def test_a_scheme_that_is_not_at_hand_costs_only_its_columns(monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(Scheme=Uniform))
    run = train("steps=60 backend=torch replay._target_=mine.Scheme")
    assert "probability" in per_dqn.load_replay(run)
    monkeypatch.delitem(sys.modules, "mine")
    with pytest.warns(UserWarning, match="priority and probability are left out"):
        table = per_dqn.load_replay(run)
    assert "probability" not in table
    assert table["draws"].any()


@pytest.mark.parametrize("name", ["format-1/dqn-frames", "format-1/td3", "format-2/dqn-bits"])
def test_an_older_run_loads_without_the_columns_that_it_lacks(name):
    table = per_dqn.load_replay(ROOT / "tests/fixtures" / name)
    assert not {"step", "episode", "draws"} & set(table)
    assert table["probability"].sum() == pytest.approx(1)


def test_the_report_finds_what_is_favoured():
    table = pd.DataFrame({"action": 0, "reward": [0.0] * 9 + [5.0], "obs[0]": [0, 1] * 5})
    table = table.assign(draws=[2] * 9 + [22], uniform_draws=1.0, **{"obs[1]": [0] * 9 + [1]})
    draws = Draws(table, stored=None)
    assert draws.telling_numbers == ["obs[1]", "obs[0]"]
    assert draws.groups[0] == ("High reward (5 or more)", 0.1, 22, 5.5)
    assert draws.share_of_top_tenth(draws.actual) == 0.55


def test_ratios_are_those_of_the_values_that_are_known():
    draws = Draws(pd.DataFrame({"draws": [1, 3, 8, 0], "uniform_draws": 1.0}), stored=None)
    bins = draws.ratios([5, 5, 7, np.nan])
    assert (bins["middle"].tolist(), bins["ratio"].tolist()) == ([5, 7], [2 / 3, 8 / 3])


def test_wide_observations_are_ranked_with_bounded_work(monkeypatch):
    numbers = np.random.default_rng(0).random((2000, 500))
    table = pd.DataFrame(numbers).add_prefix("obs.")
    table = table.assign(draws=1 + 5 * (numbers[:, 321] > 0.9), uniform_draws=1.0)
    sizes, bins = [], replay_draws._bins
    monkeypatch.setattr(replay_draws, "_MOST_CELLS", 100_000)
    monkeypatch.setattr(replay_draws, "_bins", lambda each: sizes.append(len(each)) or bins(each))
    monkeypatch.setattr(pd.Series, "min", None)  # pandas takes milliseconds for a column alone.
    assert Draws(table, stored=None).telling_numbers[0] == "obs.321"
    assert sum(sizes) == pytest.approx(100_000, rel=0.01)


def test_the_report_of_an_older_run_says_what_it_shows_and_replaces_only_itself(cli):
    shutil.copytree(ROOT / "tests/fixtures/format-1/dqn", "run")
    assert cli("run", command="report")[:2] == (0, f"Wrote {Path('run/report.html')}\n")
    assert "did not count its draws" in Path("run/report.html").read_text("utf-8")
    Path("mine.html").write_text("mine")
    assert "--force" in cli("run", "--output", "mine.html", command="report")[2]
    assert "must end in .html" in cli("run", "--output", "paper.pdf", command="report")[2]
    assert Path("mine.html").read_text() == "mine"


def test_the_example_in_the_docs_runs(capsys):
    page = (ROOT / "docs/replay.md").read_text("utf-8")
    exec(page.split("```py\n")[1].split("```")[0], {})
    assert "uniform_draws" in capsys.readouterr().out
