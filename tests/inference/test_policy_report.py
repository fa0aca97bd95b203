import base64
import html
import math
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from helpers import train
from hypothesis import example, given
from hypothesis import strategies as st

import per_dqn
from per_dqn import evaluate, load_policy
from per_dqn.envs.task import Task
from per_dqn.errors import SettingsError
from per_dqn.inference.report import figures, imitation, maps, tree
from per_dqn.inference.report.infos import Infos
from per_dqn.inference.report.names import Features, Part, parts_of
from per_dqn.inference.report.program import program
from per_dqn.inference.report.steps import States, Step, Traces
from per_dqn.judge import Episode
from per_dqn.training import evaluation

pytestmark = pytest.mark.extras

QUICK = "steps=1 eval.max_steps=null normalize.observations=false"
AWKWARD = "fi\ufb01\u0301²温1_ #'\"\\\n\r\0\ud800"
ROW = spaces.Box(-1, 1, (3,))


class Plant(gym.Env):
    """Random observations, in any spaces. It raises on an action that its mask forbids."""

    def __init__(self, observed=ROW, acted=None, mask=None, length=8, form=lambda obs: obs):
        self.observation_space, self.action_space = observed, acted or spaces.Discrete(3)
        self._mask, self._length, self._form, self.seeds = mask, length, form, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.observation_space.seed(seed)
        self._time = self._used = 0
        return self._observe()

    def step(self, action):
        assert self.action_space.contains(action)
        assert self._allows(action)
        self.acted = True
        self._time, self._used = self._time + 1, self._used + np.sum(action)
        reward = float(np.sin(np.ravel(action) + self.np_random.normal()).sum())
        obs, info = self._observe()
        info |= {"used": self._used, "cost": {"fuel": -2 * reward}, "mode": "a private word"}
        return obs, reward, False, self._time == self._length, info

    def _observe(self):
        mask, self._allows = self._mask(self.np_random) if self._mask else (None, lambda _: True)
        return self._form(self.observation_space.sample()), {"action_mask": mask}


def some_of(rng, count):
    return (rng.random(count) < 0.5) | (np.arange(count) == rng.integers(count))


def plain_mask(rng):
    mask = some_of(rng, 4)
    return mask.tolist(), lambda action: mask[action - 2]


def rows_mask(rng):
    rows = some_of(rng, 2), some_of(rng, 3)
    return rows, lambda action: rows[0][action[0] - 1] and rows[1][action[1]]


def grid_mask(rng):
    grid = some_of(rng, 6).reshape(2, 3)
    return grid, lambda action: grid[action[0] - 1, action[1]]


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(imitation, "_ENOUGH_STEPS", 100)
    monkeypatch.setattr(imitation, "_LEAVES", (6,))
    monkeypatch.setattr(imitation, "_MORE_LEAVES", ())
    monkeypatch.setattr(maps, "_CELLS", 8)
    monkeypatch.setattr("per_dqn.inference.scoring.load_policy", lively_policy)


def lively_policy(*arguments, **options):
    """An untrained one takes the same action everywhere."""
    policy, generator = load_policy(*arguments, **options), torch.Generator().manual_seed(1)
    for weights in policy.greedy.parameters():
        if weights.ndim > 1:
            weights.data.normal_(0, 0.5, generator=generator)
    return policy


@pytest.fixture
def undrawn(monkeypatch):
    """Laying a figure out takes longer than all the rest."""
    monkeypatch.setattr(figures, "svg_uri", lambda figure: "data:,")


def reported(make, settings="", **options):
    run = train(f"{QUICK} {settings}", env=make)
    result = evaluate(run, env=make, report="out.html", **{"episodes": 3} | options)
    return run, result, Path("out.html").read_text("utf-8")


def printed_rule(text):
    names = {}
    exec(html.unescape(re.search(r"<pre[^>]*>(.*)</pre>", text, re.S)[1]), names)
    return names["tree"]


def cells(text, name):
    """The means in each table's row of that name."""
    rows = re.findall(rf">{re.escape(name)}<small>(.*?)</tr>", text, re.S)
    return [[float(x) for x in re.findall(r"<td>(?:<b.*?>)?([-+.\de]+)", row)] for row in rows]


PAIR = spaces.MultiDiscrete([2, 3], start=[1, 0])
NESTED = spaces.Dict({'it\'s "odd"\n': ROW, "if": spaces.Tuple([spaces.Discrete(4, start=1)])})
KINDS = {
    "masked": ("", {"acted": spaces.Discrete(4, start=2), "mask": plain_mask}),
    "rows": ("", {"acted": PAIR, "mask": rows_mask}),
    "grid": ("", {"acted": PAIR, "mask": grid_mask}),
    "branches": ("agent.branches=true", {"acted": PAIR, "mask": rows_mask}),
    "switches": ("", {"acted": spaces.MultiBinary([2, 2]), "observed": spaces.Discrete(9)}),
    "continuous": ("", {"acted": spaces.Box(-30, 0.1, (2,)), "observed": NESTED}),
    "ids": ("", {"observed": spaces.Dict({"9f86d081-884c-7d65-9a2f-eaa0c55ad015": ROW})}),
    "whole": ("", {"acted": spaces.Box(0, 900, (1,), int), "form": lambda obs: obs[None]}),
    "stack": ("preprocess.frame_stack=3", {"acted": spaces.Box(-9, 9, ()), "observed": NESTED}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_printed_tree_is_legal_and_earns_what_the_page_says(kind, undrawn):
    settings, arguments = KINDS[kind]
    run, result, text = reported(lambda: Plant(**arguments), settings)
    again = evaluate(run, env=lambda: Plant(**arguments), episodes=3, rule=printed_rule(text))
    assert " <= " in result.tree.text
    assert ("history" in result.tree.text) == (kind == "stack")
    assert again.baselines["rule"].values == result.tree.score.values
    assert cells(text, "Return")[0][1] == pytest.approx(again.baselines["rule"].mean, abs=0.006)


@pytest.mark.parametrize("levels", [[0, 5, 20], np.linspace(0, 1, 99), ["off", "low", "high"]])
def test_a_policy_from_a_log_has_its_columns_and_labels(levels, undrawn):
    rng, is_text = np.random.default_rng(0), isinstance(levels[0], str)
    columns = {"temp °C": rng.uniform(-1, 1, 200), "flow": rng.uniform(-1, 1, 200)}
    observed, acted = spaces.Box(-1, 1, (2,)), spaces.Discrete(21)
    if is_text:
        columns["flow"], acted = rng.choice(["dry", "wet"], 200), spaces.Discrete(3)
        observed = spaces.Dict({"temp °C": spaces.Box(-1, 1, ()), "flow": spaces.Discrete(2)})
    acted = spaces.Box(0, 1, (1,), float) if len(levels) > 3 else acted
    columns |= {"Valve": rng.choice(levels, 200), "reward": 1, "episode": np.arange(200) // 10}
    settings = ["steps=2", "backend=torch", "columns.action=Valve", "network.hidden=[16]"]
    run = per_dqn.train(settings, data=pd.DataFrame(columns), quiet=True)
    options = {"env": lambda: Plant(observed, acted), "episodes": 3}
    result = evaluate(run, report="out.html", **options)
    text = Path("out.html").read_text("utf-8")
    again = evaluate(run, rule=printed_rule(text), **options)
    assert again.baselines["rule"].values == result.tree.score.values
    assert "temp_C <= " in result.tree.text
    assert ("Valve = " in text) == (len(levels) > 3)
    assert bool(re.search("# '(off|low|high)'", result.tree.text)) == is_text


def test_a_report_changes_no_number_and_its_tree_is_fitted_on_other_episodes(undrawn):
    class Wearing(Plant):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward - len(self.seeds), *rest

    def make():
        made.append(Wearing(acted=spaces.Box(-1, 1, (1,))))
        return made[-1]

    made, options = [], {"episodes": 3, "rule": lambda obs: [0.3]}
    run, result, text = reported(make, **options)
    measured, seeds = made[-1].seeds[1:4], made[-1].seeds
    assert seeds[-3:] == measured
    assert sum(seed in measured for seed in seeds) == 5 * 3  # One time for each column.
    assert str(result) == str(evaluate(run, env=make, **options))
    both = evaluate(run, env=make, baselines=True, **options)
    shown = both.policy, *(both.baselines[name] for name in ("rule", "constant", "random"))
    assert np.delete(cells(text, "Return")[0], 2) == pytest.approx(
        [each.mean for each in shown], abs=0.006
    )
    assert len(set(cells(text, "used")[0])) == 5  # None is left with another's last action.
    assert "a private word" not in text


def test_the_tables_hold_each_numbers_mean_and_paired_difference(undrawn):
    _, result, text = reported(Plant, rule=lambda obs: 2, baselines=True)
    fuel, less = cells(text, "cost.fuel")[:2]
    assert fuel[0] == pytest.approx(-2 * result.policy.mean, abs=0.006)
    assert less[0] == pytest.approx(-2 * result.differences["rule"].mean, abs=0.006)
    assert cells(text, "used")[0][1] == 16


def test_of_trees_that_earn_alike_the_smallest_is_printed(undrawn, monkeypatch):
    monkeypatch.setattr(imitation, "_LEAVES", (6, 2, 4))
    flat = [lambda env: gym.wrappers.TransformReward(env, lambda reward: 1.0)]
    assert reported(Plant, wrappers=flat)[1].tree.text.count(" <= ") == 1


def test_a_leaf_first_wishes_for_what_is_taken_whenever_it_is_legal():
    legal = np.array([[1, 1, 0]] * 6 + [[1, 1, 1]] * 3 + [[1, 0, 0]], bool)
    actions = np.array([1.0] * 5 + [0] + [2] * 3 + [0])
    lesson = tree.Lesson(np.zeros((10, 0)), actions, np.ones(10), legal)
    assert tree.fit([lesson], [], Part("a", 0, 2, True), 2) == [2, 1, 0]


def tallied(*episodes, length=None):
    infos, env = Infos(), SimpleNamespace()
    observe = infos.observer("policy", env)
    for number, episode in enumerate(episodes):
        for time, env.info in enumerate(episode):
            observe(Step(number, time, None, None, None, 0.0))
    rows = infos.rows({"policy": [Episode(0, length or len(each)) for each in episodes]})
    return infos, [(row.name, row.values["policy"]) for row in rows if row.is_likely]


@pytest.mark.parametrize(
    ("episodes", "expected"),
    [
        ([[1, 3, 0], [2, 0, 2]], [[4, 4]]),
        ([[0, 1, 1], [2, 2, 5]], [[1, 5]]),
        ([[-1, -2, -4], [0, 0, -3]], [[-4, -3]]),
        ([[7, 7], [9, 9]], [[7, 9]]),
        ([[True, None, True], [None, None, None]], [[2, 0]]),
        ([[1, None, 2], [None, 3, None]], [[3, 3]]),
        ([[1, 2, 3, 4, 3], [-1, -2, -3, -4, -5]], [[13, -15], [3, -5]]),
        ([[2, math.nan, 1, 4], [math.inf, math.nan]], [[7, math.nan]]),
    ],
)
def test_a_key_is_summed_unless_it_moves_like_a_running_total(episodes, expected):
    _, rows = tallied(*([{} if x is None else {"k": x} for x in each] for each in episodes))
    np.testing.assert_equal([values for _, values in rows], expected)


def test_nested_odd_and_very_many_keys():
    info = {"table": dict.fromkeys(range(5000), 1), "queue": np.array([1, 2]), "a": {"b": [3.0]}}
    info |= {"text": "5", "sim": object(), "image": np.ones((99, 2)), "password": 48151623, "x": 4}
    infos, rows = tallied([{"action_mask": [1, 0]} | dict(reversed(info.items()))])
    assert rows[:4] == [("x", [4]), ("a.b", [3]), ("queue[0]", [1]), ("queue[1]", [2])]
    assert (len(rows), infos.are_too_many) == (100, True)
    assert set(infos.left_out) == {"text", "sim", "image", "password"}


def test_an_endless_episodes_info_counts_as_far_as_its_return(monkeypatch):
    monkeypatch.setattr(evaluation, "CUT", 3)
    assert tallied([{"k": time} for time in range(9)], length=3)[1] == [("k", [2])]


def test_traces_keep_the_worst_episode_and_stay_small():
    traces = Traces({0})
    for episode, score in enumerate([5, 3, -8, 9, 1]):
        for time in range(5000 if episode == 2 else 2):
            traces(Step(episode, time, np.zeros((1, 2)), None, np.zeros(1), score))
    assert traces.keys() == {0, 2, 4}
    assert [step.number for step in traces[2].steps] == list(range(0, 5000, 8))


def known_policy(width, choose):
    task = Task(spaces.Box(-1, 1, (width,)), spaces.Discrete(4))
    policy = SimpleNamespace(task=task, choose=lambda rows, masks: choose(rows))
    values = np.random.default_rng(0).uniform(-1, 1, (400, 1, width))
    met = States(values, None, choose(values[:, 0])[:, None].astype(float))
    return policy, Features(task, 1, None), parts_of(task, None), met


def test_the_map_is_over_the_two_features_that_matter_even_among_hundreds():
    def choose(rows):
        return np.where(rows[:, 7] > 0.9, 3, 1 * (abs(rows[:, 250]) > 0.5) + (rows[:, 90] > 0.6))

    policy, features, parts, met = known_policy(300, choose)
    over = maps.ranked(maps.importance(policy, features, parts, met)[:, 0])
    assert over == [250, 90, 7]
    drawn = maps.action_map(policy, features, parts[0], 0, over[:2], met)
    assert maps.typical_state(met)[0, 7] < 0.9
    expected = 1 * (abs(drawn.axes[0][:, None]) > 0.5) + (drawn.axes[1] > 0.6)
    np.testing.assert_equal(drawn.actions, expected)


def test_with_masks_the_map_shows_only_what_was_done():
    policy, features, parts, _ = known_policy(1, lambda rows: np.full(len(rows), 3))
    met = States(np.reshape([0.0, 0, 0, 2], (4, 1, 1)), np.ones((4, 4)), np.c_[[1, 2, 2, 0]])
    drawn = maps.action_map(policy, features, parts[0], 0, [0], met)
    np.testing.assert_equal(drawn.actions, [2, np.nan, 0])


def test_a_tree_finds_round_thresholds_even_in_timestamps():
    times = 1.7e9 + np.arange(0, 60, 0.7)
    lesson = tree.Lesson(times[:, None], 1.0 * (times > 1.7e9 + 30), times * 0, np.ones((86, 0)))
    found = tree.fit([lesson], [tree.Input(0)], Part("a", 0, 1, True), 8)
    assert found == tree.Split(tree.Input(0), 1_700_000_030, [0], [1])


@given(st.lists(st.floats(-1e300, 1e300), min_size=2, max_size=2, unique=True).map(sorted))
@example([math.nextafter(1, 0), 1.0])
def test_a_threshold_parts_its_two_sides(ends):
    assert ends[0] <= tree.roundest(*ends) < ends[1]


@given(
    st.lists(
        st.text(st.sampled_from(AWKWARD)) | st.sampled_from(["obs", "float", "if"]),
        min_size=4,
        max_size=4,
    )
)
def test_no_name_changes_what_the_text_does(words):
    task = Task(spaces.Dict([(words[0], ROW)]), spaces.MultiDiscrete([2]))
    own = [each.name for each in Features(task, 1, None)]
    features = Features(task, 1, dict(zip(own, words, strict=False)))
    split = tree.Split(tree.Input(0), 0.5, [0], tree.Split(tree.Input(1), 0.5, [1], [0]))
    names = {}
    exec(program([split], features, parts_of(task, words[3:]), (1,), None), names)
    rows = [0, 0, 0], [1, 0, 0], [1, 1, 0]
    assert [names["tree"]({words[0]: row}) for row in rows] == [[0], [1], [0]]


def test_the_text_keeps_a_stacks_history_for_one_episode():
    task, names = Task(spaces.Box(-9, 9, (3, 1)), spaces.Discrete(2)), {}
    rose = tree.Split(tree.Input(0, 2, True), 0.5, [0], [1])
    exec(program([rose], Features(task, 3, None), parts_of(task, None), (), None), names)
    assert [names["tree"]([level]) for level in (1, 2, 2, 2, 0)] == [0, 1, 1, 0, 0]
    names["tree"].reset()
    assert names["tree"]([9]) == 0


def test_the_command_keeps_names_as_text_and_writes_no_secret_and_no_address(cli, monkeypatch):
    monkeypatch.setenv("FEED_API_KEY", secret := "hunter2hunter2")
    gym.register("Reported-v0", Plant)
    run = train(f"{QUICK} env=Reported-v0")
    names = ["$a_$ & <b>", '温度, "°C"', f"at {secret}"]
    given = (
        "--feature-names",
        f'$a_$ & <b>, "温度, ""°C""",at {secret}',
        "--action-names=_a,$b$,</pre>",
    )
    code, out, _ = cli(run.run_dir, "--report=a/b.html", "--episodes=2", *given, command="evaluate")
    text = Path("a/b.html").read_text("utf-8")
    images = [base64.b64decode(each) for each in re.findall(r'base64,([^"]*)', text)]
    drawn = {word for each in images for word in ElementTree.fromstring(each).itertext()}
    assert (code, out.splitlines()[-1], len(images)) == (0, "Report: a/b.html", 2)
    assert {*names[:2], "at <hidden>", "$b$"} <= drawn
    assert all(name in html.unescape(text) and name not in text for name in names[:2])
    assert not re.search(rf"{secret}|://|<script|<link", text)
    assert printed_rule(text)(np.zeros(3)) in range(3)


@pytest.mark.parametrize(
    ("settings", "observed", "why"),
    [
        ("memory=true agent.batch_size=64", ROW, "has memory"),
        (
            "",
            spaces.Dict(eye=spaces.Box(0, 255, (12, 12, 1), np.uint8), row=ROW),
            "looks at pixels",
        ),
        ("", spaces.Box(0, 1, (20_001,)), "more than 20,000 numbers"),
    ],
)
def test_what_does_not_apply_is_left_out_with_its_reason(settings, observed, why, undrawn):
    _, result, text = reported(lambda: Plant(observed, length=2), settings, episodes=1)
    assert (result.tree, text.count(why), text.count("<img")) == (None, 2, 1)


def test_bad_input_is_refused_before_any_episode_and_only_our_page_is_replaced(
    undrawn, monkeypatch
):
    run, _, text = reported(lambda: Plant(NESTED))
    evaluate(run, env=lambda: Plant(NESTED), episodes=3, report="out.html")
    assert Path("out.html").read_text("utf-8") == text
    Path("mine.html").write_text("mine")
    env = Plant(NESTED)
    for options, message in [
        ({"report": "mine.html"}, "add --force"),
        ({"report": "out.pdf"}, "must end in .html"),
        ({"report": None, "action_names": ["a"]}, "are for a report"),
        ({"action_names": ["a"]}, "got 1 action names, but there are 3"),
        ({"action_names": "abc"}, "must be a list"),
        ({"feature_names": list("abcd")}, "OLD=NEW"),
        ({"feature_names": ["else=x"]}, "no feature 'else'"),
        ({"episodes": 10_001}, "from 1 to 10,000"),
    ]:
        with pytest.raises(SettingsError, match=message):
            evaluate(run, env=lambda: env, **{"report": "out.html"} | options)
    assert not hasattr(env, "acted")

    def wandering():
        os.chdir(run.run_dir)
        return Plant(NESTED)

    evaluate(run, env=wandering, report="mine.html", force=True, feature_names=["if.0=shift"])
    assert "shift" in Path("mine.html").read_text("utf-8")
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(SettingsError, match=r"pip install 'per-dqn\[report\]'"):
        evaluate(run, env=wandering, report="out.html")
