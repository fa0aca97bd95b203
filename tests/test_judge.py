"""The judge against known truths. scripts/judge_study.py has the same with more trials."""

import importlib

import numpy as np
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from per_dqn.judge import ONE_SAMPLE, Episode, Seen, clearly_above, judge, number


def episodes(values):
    return [*map(Episode, values)]


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("judge_study")


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (10, 2.262)])
def test_without_a_tail_the_interval_is_students(count, t):
    values = np.arange(count)
    reach = t * values.std(ddof=1) / count**0.5
    assert judge(episodes(values)).interval - values.mean() == pytest.approx([-reach, reach], 3e-4)


@pytest.mark.parametrize(
    ("failures", "count", "low"), [(0, 10, 0.692), (1, 30, 0.828), (9, 900, 0.981)]
)
def test_for_successes_it_is_clopper_and_pearsons(failures, count, low):
    found = judge(episodes(np.arange(count) >= failures), seen=Seen(0, 1, 5000))
    assert 1 - found.interval[0] == pytest.approx(1 - low, rel=0.06)


def test_intervals_cover_and_verdicts_hold_on_every_kind_of_return(study):
    rng = np.random.default_rng(0)
    for name, draw in study.RETURNS.items():
        assert study.coverage(rng, draw, 10, 5000, 100) >= 0.9, name
        assert study.false_verdicts(rng, draw, 10, 5000, 100) <= 0.07, name
    assert study.power(rng, 30, 5000, 100) >= 0.88


def test_as_many_episodes_as_it_asks_for_do_settle_the_lead():
    seen = Seen(-300, 1, 5000)
    needed = judge(episodes([1] * 10), episodes([0] * 10), seen).needed
    signs = [
        judge(episodes([1] * n), episodes([0] * n), seen).sign
        for n in (needed // 2, needed * 5 // 4)
    ]
    assert signs == [0, 1]


def test_recorded_histories_count_once_however_often_they_are_played():
    histories = [Episode(score, 250, trace=score) for score in (3, 5, 10)]
    once, often = (judge(histories * n, own=False).interval for n in (1, 30))
    assert often == pytest.approx(once)
    assert judge(histories[:1] * 9, episodes(range(9)), own=False).basis == ONE_SAMPLE
    assert judge(histories * 30).interval[0] > 5  # A task's own episodes may repeat by chance.


@given(st.lists(st.integers(-99, 99), min_size=2, max_size=9), st.sampled_from([1e-6, 7, 1e9]))
def test_a_verdict_does_not_depend_on_the_unit_or_on_who_is_first(values, unit):
    def lead(unit, order):
        sides = [episodes(np.multiply(values, unit)), episodes(np.zeros(len(values)))][::order]
        return judge(*sides, Seen(-100 * unit, 100 * unit, 50))

    assert lead(1, 1).sign == lead(unit, 1).sign == -lead(1, -1).sign


def test_one_outlier_neither_makes_nor_hides_a_rise():
    noise = np.random.default_rng(0).normal(size=40)
    assert not clearly_above(np.append(noise, 1e9), noise)
    assert clearly_above(noise + 2, np.append(noise, -1e9))


@pytest.mark.parametrize(
    ("value", "width", "text"),
    [
        (0.003, 0, "0.0030"),
        (3124.7, 0, "3124.70"),
        (1000.004, 0.002, "1000.0040"),
        (2e-12, 0, "2e-12"),
        (0, 0, "0.00"),
    ],
)
def test_numbers_show_their_significant_digits(value, width, text):
    assert number(value, width) == text
