"""Every scheme changes the draws of every agent, with errors of the size that the agent has."""

import itertools

import pytest
from helpers import settings_for, train

from per_dqn.analysis.stored_replay import StoredReplay
from per_dqn.replay.building import build_scheme

AGENTS = {"dqn": "CartPole-v1", "rainbow": "CartPole-v1"}
AGENTS |= dict.fromkeys(["ddpg", "td3", "sac"], "Pendulum-v1")
SCHEMES = "proportional", "rank", "lap", "relo", "reaper", "recency"  # Most tests use smoothed.
QUICK = {*zip([*AGENTS, "dqn"], SCHEMES, strict=True), ("td3", "lap"), ("sac", "lap")}
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.learning)
    for case in itertools.product(AGENTS, SCHEMES)
]


def distance_from_uniform(agent, scheme):
    """The share of the draws that goes elsewhere, among items whose errors have been seen."""
    short = "steps=130 train.learning_starts=100 train.every=1 agent.batch_size=32 backend=torch"
    buffer = StoredReplay(
        train(f"{short} env={AGENTS[agent]} agent={agent} replay={scheme}")
    ).buffer
    probabilities = buffer.probabilities()[buffer.draws() > 0]
    return abs(probabilities / probabilities.sum() - 1 / len(probabilities)).sum() / 2


@pytest.mark.parametrize(("agent", "scheme"), CASES)
def test_a_scheme_changes_the_draws(agent, scheme):
    assert distance_from_uniform(agent, scheme) > 0.01


def test_a_fixed_floor_above_the_errors_does_not():
    assert distance_from_uniform("td3", "lap replay.relative=false") < 0.01


def test_recency_mixes_with_priorities():
    scheme = build_scheme(settings_for("replay=rank replay.recent_mix=0.3 replay.uniform_mix=0.1"))
    assert (scheme.recent, scheme.uniform, type(scheme.scheme).__name__) == (0.3, 0.1, "Rank")
