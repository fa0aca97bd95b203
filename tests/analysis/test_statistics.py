from pathlib import Path

import numpy as np
import pytest

from per_dqn.analysis.runs import Run
from per_dqn.analysis.statistics import estimate, verdict


def scores(rng, shape):
    """Like real ones: most seeds do well, and some collapse."""
    return np.where(
        rng.random(shape) < 0.2, rng.uniform(10, 300, shape), rng.normal(450, 20, shape)
    )


def verdicts(baseline, arms):
    return [verdict(dict(enumerate(baseline)), dict(enumerate(arm)), len(arms)) for arm in arms]


@pytest.mark.parametrize(("seeds", "arms"), [(4, 2), (5, 3), (10, 2), (10, 4)])
def test_identical_arms_rarely_get_a_winner(seeds, arms):
    samples = scores(np.random.default_rng(0), (200, arms, seeds))
    winners = sum(any(v.word != "inconclusive" for v in verdicts(s[0], s[1:])) for s in samples)
    assert winners / len(samples) <= 0.065


def test_a_difference_is_found_beneath_the_luck_that_a_seeds_runs_share():
    rng = np.random.default_rng(0)
    luck, gaps = rng.normal(0, 50, (20, 1, 10)), np.array([[0], [2], [-2]])
    samples = luck + rng.normal(size=(20, 3, 10)) + gaps
    words = np.array([[v.word for v in verdicts(s[0], s[1:])] for s in samples])
    assert ((words == ["better", "worse"]).mean(0) >= 0.8).all()


def test_the_interval_by_hand():
    # The differences 1, 2, 3, 6 have the mean 3 and the standard error sqrt(14 / 12) = 1.080.
    # Tables give t = 3.182 and 4.177, for 3 degrees of freedom and 2.5% and 1.25% in a tail.
    baseline, arm = {7: 10, 8: 0, 9: 50, 5: 1}, {5: 7, 7: 11, 8: 2, 9: 53}
    for arms, reach in (1, 3.437), (2, 4.511):
        found = verdict(baseline, arm, arms)
        assert found.difference == pytest.approx((3, 3 - reach, 3 + reach), abs=2e-3)
        assert (found.word, found.p_value) == ("inconclusive", pytest.approx(0.0691 * arms, 0.01))


def test_other_seeds_are_not_paired():
    baseline = dict(enumerate([0, 10, 20, 30]))
    assert verdict(baseline, dict(enumerate([1, 11, 21, 31.1]))).word == "better"
    assert verdict(baseline, dict(enumerate([1, 11, 21, 31.1], 1))).word == "inconclusive"


def test_the_seeds_needed_are_those_of_cohens_table():
    # Half a deviation takes 34 pairs, at the 5% level and with a power of 80%.
    noise = np.array([-1.0, 1, -1, 1]) * np.sqrt(3 / 4)
    assert verdicts([0] * 4, [0.5 + noise])[0].seeds_needed == 34
    assert verdicts([0] * 4, [noise])[0].seeds_needed == np.inf


def test_equal_scores_and_too_few_seeds_decide_nothing():
    assert verdicts([500] * 10, [[500] * 10])[0][:3] == ("inconclusive", 1, (0, 0, 0))
    words = [verdicts([0] * seeds, [[9] * seeds])[0].word for seeds in (0, 1, 3, 4)]
    assert words == ["inconclusive"] * 3 + ["better"]


def test_the_interquartile_mean_ignores_the_outer_quarters():
    found = estimate([-1000, 0, 1, 2, 3, 4, 50, 1000])
    assert found.low < found.value == 2.5 < found.high


def test_the_measures_of_one_run():
    curve = np.array([[10, 0, 0], [20, 0, 8], [40, 0, 4], [50, 0, 9]])
    run = Run(Path(), None, {}, {"eval/return": curve})
    assert run.area == (0 + 80 + 80 + 90) / 50
    assert [run.steps_to(threshold) for threshold in (8, 9, 10)] == [20, 50, None]
    assert [run.stayed_solved(threshold) for threshold in (4, 8, 10)] == [True, False, None]
