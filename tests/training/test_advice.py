import re

import numpy as np
import pytest
from helpers import TINY, settings_for

from per_dqn.training.advice import advice

ENDS = np.arange(100, 10_001, 100)
NOISE = np.random.default_rng(0).normal(0, 1, 100)
LEARNED = np.minimum(ENDS / 100, 50) + NOISE


def told(returns, evaluations, value=1.0, threshold=None, job="", lengths=100 + 0 * ENDS):
    curves = {
        "train/episode_return": [(end, 0, r) for end, r in zip(ENDS, returns, strict=False)],
        "train/episode_length": [(0, 0, length) for length in lengths[: len(returns)]],
        "eval/return": [(0, 0, score) for score in evaluations],
        "train/q_value": [(0, 0, value)],
    }
    text = advice(settings_for(f"steps=10000 {job}"), curves, threshold)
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
        ((LEARNED, [50, 10]), "fell from 50 to 10.*agent.lr"),
        ((NOISE - ENDS / 1e4, [-1]), "has not learned.*memory=true"),
        ((NOISE, [0], 1, None, "env=Pendulum-v1"), "frame_stack=4"),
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
    assert "whole state" not in told(NOISE, [0], job=job)


def test_a_rise_that_luck_could_explain_is_still_told_as_a_rise():
    noise = 60 * np.resize([1, -1, 0, 1, -1], 100)
    text = told(np.where(ENDS > 500, -16, -50) + noise, [-16])
    assert "from -50 at the start to -16" in text
    assert "not learned" not in text


def test_a_run_that_an_evaluation_saw_rewarded_is_not_sent_exploring():
    assert "explore" not in told(0 * ENDS, [1, 0])


def test_a_run_says_it_at_its_end_and_again_when_asked_to_resume(cli):
    short = "env=MountainCar-v0 +env_kwargs.max_episode_steps=111 eval.max_steps=111 steps=1110"
    job = *TINY.split(), *short.split(), "train.every=200", "run_dir=run"
    for arguments in job, ["resume=run"]:
        assert "Every episode returned -111" in cli(*arguments)[1]
