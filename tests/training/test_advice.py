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
        settings_for(" ".join([job, *re.findall(r"[a-z_.]+=[\d.e-]*\d", text)]))
    return text


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ((0 * ENDS, [0]), "never saw a reward.*epsilon_fraction"),
        ((0 * ENDS[:2], [0], 0, None, "env=Pendulum-v1"), "never saw a reward.*learning_starts"),
        ((0 * ENDS - 200, [-200]), "every episode returned -200.*epsilon_fraction"),
        ((NOISE, [0], 1e6, None, "agent.lr=3e-3"), r"diverged, to 1e\+06. Try agent.lr=0.001"),
        ((ENDS / 100 + NOISE, [50, 100]), "still improving. Try steps=30000"),
        ((LEARNED, [50, 10]), "fell from 50.*agent.lr"),
        ((NOISE, [0.5, 0.2]), "no better than at the start.*frame_stack"),
        ((LEARNED, [50, 50], 1, 60), "below 60"),
    ],
)
def test_each_cause_is_named_with_a_key_to_try(run, expected):
    assert re.search(expected, told(*run))


@pytest.mark.parametrize(
    "run",
    [
        (LEARNED, [52, 50]),
        (LEARNED + 1e6, [1e6 + 50], 1e6),
        (ENDS / 100 + NOISE, [100], 1, 90),  # Still improving, but solved.
        (NOISE, [20]),  # Exploring moves hide what the greedy policy can do.
        (0 * ENDS, [1]),
        (NOISE[:6], [0]),
        (NOISE[:0], [0]),
    ],
)
def test_nothing_is_said_of_a_good_run_or_on_too_little_evidence(run):
    assert told(*run) is None


def test_a_run_says_it_at_its_end_and_again_when_asked_to_resume(cli):
    short = "env=MountainCar-v0 +env_kwargs.max_episode_steps=120 eval.max_steps=120 steps=1300"
    job = *TINY.split(), *short.split(), "agent.epsilon_end=0", "run_dir=run"
    for arguments in job, ["resume=run"]:
        assert "has not learned: every episode returned -120" in cli(*arguments)[1]
