"""A table becomes the steps that a person would read from it, or is refused by row and column."""

import csv
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from per_dqn.config.names import named
from per_dqn.config.settings import ColumnSettings
from per_dqn.errors import SettingsError
from per_dqn.logs import log as log_module
from per_dqn.logs import table
from per_dqn.logs.opening import open_log
from per_dqn.logs.plan import Plan

CLEAN = """\
episode,time,temp,mode,action,reward,terminated
2,1,20.5,day,up,1,false
2,2,21.5,night,down,2,false
2,3,22.5,day,,,
10,1,30.5,night,hold,3,false
10,2,31.5,day,up,4.5,true
"""


def read(text, name="log.csv", **columns):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return open_log(name, ColumnSettings(**columns))


def steps_of(log):
    return log.steps(log.episodes, log.task(next(iter(log.action_spaces))))


def test_each_row_is_a_step_to_the_next_row_of_its_episode():
    log = read(CLEAN)
    steps = steps_of(log)
    assert list(log.observation_space) == ["temp", "mode"]
    assert log.action_spaces["discrete"].labels == ["down", "hold", "up"]
    assert steps.obs.tolist() == [[20.5, 1, 0], [21.5, 0, 1], [30.5, 0, 1], [31.5, 1, 0]]
    assert steps.next_obs[:3, 0].tolist() == [21.5, 22.5, 31.5]
    assert steps.action.tolist() == [2, 0, 1, 2]
    assert steps.reward.tolist() == [1, 2, 3, 4.5]
    assert steps.terminal.tolist() == [False, False, False, True]


HEADER, *ROWS = CLEAN.splitlines()
SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "a byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "a title": f"Plant log\n\n{CLEAN}",
    "blank rows": CLEAN.replace("\n10,1", "\n\n,,,,,,\n10,1") + "\n\n",
    "upper case": CLEAN.upper(),
    "mixed case": CLEAN.replace("up,4", "Up,4"),
    "yes and no": CLEAN.replace("true", "yes").replace("false", "no"),
    "spaces": CLEAN.replace(",", " , "),
    "interleaved": "\n".join([HEADER, *(ROWS[n] for n in (4, 2, 0, 3, 1))]),
    "dates": "\n".join([HEADER, *(row.replace(",", ",2031-12-0", 1) for row in ROWS[::-1])]),
    "a saved index": "\n".join([f",{HEADER}", *(f"{n},{row}" for n, row in enumerate(ROWS))]),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_files_as_people_save_them_give_the_same_log(text):
    assert read(text).digest() == read(CLEAN).digest()


def test_other_sources_give_the_same_log():
    wanted, frame = read(CLEAN).digest(), pd.read_csv("log.csv")
    frame.to_parquet("log.parquet")
    for data in "log.parquet", named(frame, "<DataFrame>"):
        assert open_log(data, ColumnSettings()).digest() == wanted
    assert read(CLEAN.replace(",", ";").replace(".", ","), decimal="comma").digest() == wanted


def test_names_of_files_and_columns_stay_text():
    read(CLEAN.replace("20.5", "99"), "log1'.csv")
    name = 'x"); DROP TABLE t; -- *'
    text = CLEAN.replace("temp", '"' + name.replace('"', '""') + '"')
    log = read(text, "log[1]'.csv", observation=[name, "mode"])
    assert (log.digest(), next(iter(log.observation_space))) == (read(CLEAN).digest(), name)


def test_without_ids_the_flags_end_the_episodes():
    log = read("x,action,reward,done,truncated\n1,0,1,1,0\n2,1,2,0,0\n3,0,9,0,1\n4,1,4,1,0\n")
    assert log.returns(log.episodes).tolist() == [1, 2, 4]
    assert log.episodes.terminates.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("21.5", "", "column 'temp', in row 2 below the header, is empty"),
        ("21.5", "n/a", "column 'temp', in row 2 below the header, holds 'n/a', which is no num"),
        ("21.5", "inf", "row 2 below the header, holds 'inf'"),
        ("21.5", '"21,5"', "columns.decimal=comma"),
        ("night,hold", ",hold", "column 'mode', in row 4 below the header, is empty"),
        ("down", "", "column 'action', in row 2 below the header, is empty"),
        ("down", "#N/A", "column 'action', in row 2 below the header, holds '#N/A', which marks"),
        ("night,hold", "NaN,hold", "column 'mode', in row 4 below the header, holds 'NaN'"),
        ("4.5", "#DIV/0!", "column 'reward', in row 5"),
        ("true", "maybe", "holds 'maybe', which is not 1 or 0"),
        ("1,false\n2,2", "1,true\n2,2", "row 1 below the header, holds 'true', but its episode"),
        ("10,2", ",2", "column 'episode', in row 5 below the header, is empty"),
        ("10,2", "10,1", "column 'time', in row 5 below the header, holds '1', which is no later"),
        ("reward", "gain", "name its reward with columns.reward=NAME"),
        ("2,false\n", "2,false,extra\n", "line 3 has more or fewer cells"),
        ("2,2,21.5,night,down,2,false", "2,2,21.5", "line 3 has more or fewer cells"),
        ("episode,", "Plant log,,,,,,\nepisode,", "If that is a title"),
    ],
)
def test_a_fault_is_named(old, new, message):
    with pytest.raises(SettingsError, match=message):
        read(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    ("name", "cells", "doubt"),
    [("T", [61.5, 60.2, 64], "columns.time=T"), ("Time", ["22:00", "23:00", "00:00"], "no date")],
)
def test_a_doubtful_time_shuffles_no_rows(name, cells, doubt):
    text = f"episode,{name},x,action,reward\n"
    text += "".join(f"1,{cell},{n},{n % 2},0\n" for n, cell in enumerate(cells))
    with pytest.raises(SettingsError, match=f"out of order.*{doubt}.*columns.time=false"):
        read(text)
    assert steps_of(read(text, time=False, observation=["x"])).obs.tolist() == [[0], [1]]


def test_episodes_with_text_ids_keep_their_places_as_the_log_grows():
    rows = "".join(f"B{n},0,{n % 2},{n},1\n" for n in range(1, 12))
    log = read(f"episode,x,action,reward,done\n{rows}")
    assert log.returns(log.episodes).tolist() == list(range(1, 12))


def test_numbers_with_many_gaps_or_with_units_are_no_categories():
    for cells in ["1", "2", "n/a", "n/a", "n/a"], ["1.5 kg", "2.5 kg"]:
        with pytest.raises(SettingsError, match="which is no number"):
            read("x,action,reward\n" + "".join(f"{x},{n % 2},0\n" for n, x in enumerate(cells * 2)))


def test_files_that_are_no_table_in_utf_8_are_refused():
    for data, message in [
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN.replace("day", "été").encode("latin-1"), "UTF-8"),
        (HEADER, "no rows"),
        ("", "no rows"),
    ]:
        with pytest.raises(SettingsError, match=message):
            read(data)


def test_a_table_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(table, "MOST_CELLS", 34)
    with pytest.raises(SettingsError, match="more than 34 cells"):
        read(CLEAN)


def test_actions_are_answered_in_the_logs_own_terms():
    def spaces(actions):
        rows = "".join(f"{n},{action},0\n" for n, action in enumerate([*actions, actions[0]]))
        return read(f"x,action,reward\n{rows}").action_spaces

    assert spaces([-1, 1, 0])["discrete"].start == -1
    assert spaces([0, 50, 10])["discrete"].labels == [0, 10, 50]
    assert spaces(["TRUE", "FALSE"])["discrete"] == gym.spaces.Discrete(2)
    assert spaces(list(range(40)))["continuous"].dtype == np.int64
    many = spaces(list(np.arange(40) / 2))
    assert (next(iter(many)), many["continuous"].high.tolist()) == ("continuous", [19.5])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-9, 9)), max_size=25), st.booleans())
def test_interleaved_episodes_match_a_naive_reader(rows, ends):
    rows = [(0, 0), (0, 1), (0, 2), *rows]
    last = {episode: n for n, (episode, _) in enumerate(rows)}
    cells = [(e, n, n % 2, r, ends and n == last[e]) for n, (e, r) in enumerate(rows)]
    cells[1] = (*cells[1][:2], 1, *cells[1][3:])
    with open("log.csv", "w", newline="") as file:
        csv.writer(file).writerows([["episode", "x", "action", "reward", "done"], *cells])
    wanted = []
    for episode in sorted(last):
        own = [row for row in cells if row[0] == episode]
        after = [*own[1:], *own[-1:] * ends]
        wanted += [(a[1], a[2], a[3], b[1], a[4]) for a, b in zip(own, after, strict=False)]
    steps = steps_of(open_log("log.csv", ColumnSettings()))
    found = steps.obs[:, 0], steps.action, steps.reward, steps.next_obs[:, 0], steps.terminal
    assert list(zip(*found, strict=True)) == wanted


def test_a_long_episode_is_judged_in_stretches_and_loses_no_step(monkeypatch):
    log = read("x,action,reward\n" + "".join(f"{n},{n % 2},1\n" for n in range(4001)))
    plan, task = Plan(log), log.task("discrete")
    assert (plan.stretch, plan.held_out.size, plan.learned.size) == (100, 12, 28)
    both = [log.steps(spans, task).obs[:, 0] for spans in (plan.learned, plan.held_out)]
    assert sorted(np.concatenate(both)) == list(range(4000))
    monkeypatch.setattr(log_module, "_STEPS_AT_A_TIME", 300)
    pieces = list(log.in_pieces(log.episodes, task))
    assert max(len(piece.time) for piece in pieces) < 600
    assert np.concatenate([piece.time for piece in pieces]).tolist() == list(range(4000))
