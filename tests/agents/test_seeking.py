import numpy as np
import pytest
from helpers import TINY, learner_for, random_batch, settings_for, train

from per_dqn.adapt.adapter import Adapter
from per_dqn.agents import DQN

DEEP = f"{TINY} explore=deep presets=false normalize.values=true agent.epsilon_end=0"
DEEP += " agent.epsilon_start=0"


def deep(job=DEEP):
    """A learner whose exploring is watched, as in a run."""
    learner = learner_for(job)
    return learner, Adapter(settings_for(job), learner, set())


@pytest.mark.parametrize(("clock", "whole"), [(75, 21), (150, 2)])  # 26% and 2% of 80 episodes.
def test_in_a_race_ever_fewer_turns_seek_to_the_end_and_the_others_are_not_cut(clock, whole):
    (learner, adapter), obs = deep(), np.zeros((1, 4), np.float32)
    learner.guide.outlook = lambda _, remembered: np.array(
        [[[1e6, 0.0]], [[0.0, 1.0]]]
    )  # No promise is worth 1e6.
    adapter._rewards_vary = True
    adapter.endings.looped(0)
    explorer, episodes = learner.build_explorer(settings_for(DEEP), 0), []
    for length in [2] + [10] * 80:
        actions, cuts = "", 0
        for step in range(length):
            actions += str(explorer.act(obs + step, clock)[0])
            cuts += explorer.strayed(0)
            explorer.note(0, float(step == length - 1))
        explorer.episode_ended(0)
        episodes.append((actions, cuts))
    counts = {kind: episodes.count(kind) for kind in episodes[1:]}
    assert counts == {("0" * 10, 0): 40, ("11" + "0" * 8, 0): 40 - whole, ("1" * 10, 10): whole}


def test_play_counts_as_looping_once_a_step_comes_a_third_time():
    (learner, adapter), found = deep(), []
    learner.guide.outlook = lambda _, remembered: np.array([[[0.0, 0.0]], [[0.0, 1.0]]])
    explorer = learner.build_explorer(settings_for(DEEP), 0)
    for place in 1, 2, 1, 3, 1:
        explorer.act(np.full((1, 4), place, np.float32), 1)
        found.append(adapter.endings.loops)
    assert found == [False, False, False, False, True]


@pytest.mark.parametrize(("job", "widens"), [("", True), ("agent.munchausen=true", False)])
def test_gaps_widen_once_play_loops_unless_the_rule_widens_them_itself(job, widens):
    learner, adapter = deep(job := f"{DEEP} {job}")
    batch, found = random_batch(job, np.random.default_rng(0)), []
    for _ in range(2):
        found.append(learner.update(batch, lr=0.0).tolist())
        adapter.endings.looped(1)
    assert (found[0] != found[1]) == widens


@pytest.mark.parametrize(("threshold", "promise"), [(0.5, 1), (2.0, 0)])
def test_the_guide_leads_back_to_a_reward_that_has_yet_to_recur(threshold, promise):
    learner, batch = learner_for(DEEP), random_batch(DEEP, np.random.default_rng(0))
    batch.reward[:], batch.discount[:], learner.scaling.clipping[2] = 1, 0, threshold
    for _ in range(40):
        learner.update(batch, lr=0.05)
    learner.guide.counts.of = lambda rows: np.full((len(rows), 2), 100.0)
    assert learner.guide.outlook(batch.obs)[1][range(8), batch.action] == pytest.approx(
        promise, abs=0.1
    )


class EveryOtherRow(DQN):
    def step(self, batch, lr):
        _, loss, values = super().step(batch[::2], lr)
        return batch.weights, loss, values


def test_the_guide_learns_from_the_rows_that_a_users_step_selects():
    assert train("steps=60 explore=deep", agent=EveryOtherRow).summary["updates"] == 2
