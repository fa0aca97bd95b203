import re

import numpy as np
import pytest
from helpers import TINY, settings_for

from per_dqn.training.advice import advice

ENDS = np.arange(100, 10_001, 100)
NOISE = np.random.default_rng(0).normal(0, 1, 100)
LEARNED = np.minimum(ENDS / 100, 50) + NOISE


def told(
    returns,
    evaluations,
    value=1.0,
    threshold=None,
    job="",
    lengths=100 + 0 * ENDS,
    earlier=None,
    reward=1,
):
    curves = {
        "train/episode_return": [(end, 0, r) for end, r in zip(ENDS, returns, strict=False)],
        "train/episode_length": [(0, 0, length) for length in lengths[: len(returns)]],
        "eval/return": [(0, 0, score) for score in evaluations],
        "train/q_value": [(0, 0, value)],
    }
    text = advice(settings_for(f"steps=10000 {job}"), curves, threshold, earlier, reward)
    if text:  # Whatever it suggests can be typed.
        settings_for(" ".join([job, *re.findall(r"[a-z_.]+=[\w.-]*\w", text)]))
    return text


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ((0 * ENDS, [0]), "returned 0.*explore=deep"),
        ((0 * ENDS, [0], 0, None, "explore=deep"), "returned 0.*steps=30000"),
        ((0 * ENDS[:2], [0], 0, None, "env=Pendulum-v1"), "returned 0.*learning_starts"),
        ((0 * ENDS - 200, [-200]), "returned -200.*explore=deep"),
        ((NOISE, [0], 1e6, None, "agent.lr=3e-3"), r"diverged, to 1e\+06.*agent.lr=0.001"),
        ((ENDS / 100 + NOISE, [50, 100]), "still improving.*steps=30000"),
        ((LEARNED, [50, 10], 1, None, "", 100 + 0 * ENDS, 50), "fell from 50 to 10.*agent.lr"),
        ((NOISE - ENDS / 1e4, [-1]), "has not learned.*memory=true"),
        ((NOISE - ENDS / 1e4, [-1], 1, None, "env=Pendulum-v1"), "frame_stack=4"),
        ((LEARNED, [50, 50], 1, 60), "below the 60.*memory=true"),
        ((LEARNED, [52, 50]), "plateau"),
        ((LEARNED + 1e6, [1e6 + 50], 1e6), "plateau"),
    ],
)
def test_each_cause_is_named_with_a_key_to_try(run, expected):
    assert re.search(expected, told(*run))


@pytest.mark.parametrize(
    "run",
    [
        (ENDS / 100 + NOISE, [100], 1, 90),  # Still improving, but solved.
        (NOISE, [20]),  # Exploring moves hide what the greedy policy can do.
        (0 * ENDS, [1]),
        (NOISE[:6], [0]),
        (NOISE[:0], [0]),
    ],
)
def test_nothing_is_said_of_a_solved_run_or_on_too_little_evidence(run):
    assert told(*run) is None


@pytest.mark.parametrize("job", ["memory=true", "env=Pendulum-v1 preprocess.frame_stack=2"])
def test_what_is_set_already_is_not_suggested(job):
    assert "whole state" not in told(NOISE - ENDS / 1e4, [-1], job=job)


def test_nothing_is_said_against_a_run_that_has_learned():
    ruinous_start = np.where(ENDS == 200, -2.7e6, 21_340 + 9000 * NOISE)
    assert told(ruinous_start, [21_340]) is None
    shorter = np.maximum(60 - ENDS // 50, 6)
    assert told(1 + 0 * ENDS, [1], lengths=shorter) is None  # Each way through a grid pays 1.
    assert told(1.0 * (ENDS % 1500 != 0), [0.9], lengths=shorter) is None


def test_giving_up_a_small_gain_to_avoid_a_rare_loss_is_not_called_a_failure_to_learn():
    returns = np.where(ENDS == 2000, -3000, (ENDS < 2000) * (NOISE > 0))
    assert told(returns, [0]) is None


def test_values_as_large_as_a_reward_that_is_paid_back_have_not_diverged():
    assert "diverged" not in told(LEARNED / 50, [1], value=913, reward=1000)
    assert "diverged" in told(LEARNED / 50, [1], value=913)


def test_an_evaluation_that_met_a_rare_loss_is_not_called_forgetting():
    assert "lost" not in told(LEARNED, [50, -250])


def test_a_run_that_an_evaluation_saw_rewarded_is_not_sent_exploring():
    assert "explore" not in (told(0 * ENDS, [1, 0]) or "")


def test_a_run_says_it_at_its_end_and_again_when_asked_to_resume(cli):
    short = "env=MountainCar-v0 +env_kwargs.max_episode_steps=111 eval.max_steps=111 steps=1110"
    job = *TINY.split(), *short.split(), "train.every=200", "run_dir=run"
    for arguments in job, ["resume=run"]:
        assert "Every episode returned -111" in cli(*arguments)[1]
