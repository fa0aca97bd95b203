from pathlib import Path

import numpy as np
import pytest

from per_dqn.analysis.runs import Run
from per_dqn.analysis.statistics import can_decide, estimate, verdicts


def scores(rng, shape):
    """Like real ones: most seeds do well, and some collapse."""
    return np.where(
        rng.random(shape) < 0.2, rng.uniform(10, 300, shape), rng.normal(450, 20, shape)
    )


@pytest.mark.parametrize(
    ("seeds", "arms", "trials"), [(5, 2, 400), (5, 3, 300), (10, 2, 150), (10, 4, 80)]
)
def test_identical_arms_rarely_get_a_winner(seeds, arms, trials):
    samples = scores(np.random.default_rng(0), (trials, arms, seeds))
    winners = sum(any(v.word != "inconclusive" for v in verdicts(s[0], s[1:])) for s in samples)
    assert winners / trials <= 0.065


@pytest.mark.parametrize(("seeds", "gap"), [(5, 4.0), (10, 2.0)])
def test_a_real_difference_is_found_in_its_direction(seeds, gap):
    samples = np.random.default_rng(0).normal(size=(20, 3, seeds)) + np.array([[0], [gap], [-gap]])
    words = np.array([[v.word for v in verdicts(s[0], s[1:])] for s in samples])
    assert ((words == ["better", "worse"]).mean(0) >= 0.8).all()


def test_the_p_value_by_hand():
    # Of the 20 ways to split six runs in two, one is as extreme in each direction.
    assert verdicts([1, 2, 3], [[7, 8, 9]]) == [("inconclusive", pytest.approx(0.1))]
    assert verdicts([1, 2, 3], [[7, 8, 9]] * 2)[0].p_value == pytest.approx(0.2)


def test_equal_scores_and_too_few_seeds_decide_nothing():
    assert verdicts([500] * 10, [[500] * 10])[0].word == "inconclusive"
    assert [can_decide(seeds, arms=2) for seeds in (1, 3, 5)] == [False, False, True]


def test_the_interquartile_mean_ignores_the_outer_quarters():
    found = estimate([-1000, 0, 1, 2, 3, 4, 50, 1000])
    assert found.low < found.value == 2.5 < found.high


def test_the_measures_of_one_run():
    curve = np.array([[10, 0, 0], [20, 0, 8], [40, 0, 4], [50, 0, 9]])
    run = Run(Path(), None, {}, {"eval/return": curve})
    assert run.area == (0 + 80 + 80 + 90) / 50
    assert [run.steps_to(threshold) for threshold in (8, 9, 10)] == [20, 50, None]
    assert [run.stayed_solved(threshold) for threshold in (4, 8, 10)] == [True, False, None]
