import numpy as np
import pytest
import torch
from helpers import TINY, learner_for, random_batch, settings_for

from per_dqn.agents.haste import Haste, WiderGaps
from per_dqn.agents.heads import Head
from per_dqn.agents.target_rules import TargetRule
from per_dqn.agents.transfer import LEGAL, Tensors

DEEP = f"{TINY} explore=deep presets=false normalize.values=true agent.epsilon_end=0"
DEEP += " agent.epsilon_start=0"


def gamma_after(*episodes, loops=True):
    """Each episode is its length and its last rewards."""
    haste = Haste(True, 1)
    haste.loops = loops
    for length, *rewards in episodes:
        for reward in [0.0] * (length - len(rewards)) + rewards:
            haste.note(0, reward)
        haste.episode_ended(0)
        state, haste = haste.state_dict(), Haste(True, 1)
        haste.load_state_dict(state)
    return haste.gamma


def test_gamma_follows_the_shortest_way_to_the_goal():
    episodes = (500, 0.0), (300, 0.4), (500, 0.1), (500, 0.0), (100, 0.8), (200, 0.8)
    assert gamma_after(*episodes) == pytest.approx(0.97)
    assert gamma_after(*episodes, (1, 1.0)) == 0.95
    assert gamma_after(*episodes, loops=False) == 1


@pytest.mark.parametrize(
    "episodes",
    [
        pytest.param([(50, 0.0)], id="no goal yet"),
        pytest.param([(1, 0.1), (30, 1.0)], id="a larger reward lies farther"),
        pytest.param([(1, 0.1), (25, 0.0), (25, 1.0)], id="or at the time limit"),
        pytest.param([(30, 1.0), (30, 0.0)], id="all episodes are as long"),
        pytest.param([(3, 0.9), (3, 0.2)], id="waiting may bring a better offer"),
        pytest.param([(50, 0.0), (9, 1.0), (20, 0.0)], id="there is a way to fail"),
        pytest.param([(9, 1.0), (20, -1.0)], id="or a penalty"),
        pytest.param([(9, 1.0), (20, 0.5, 0.0, 0.5)], id="a reward on the way"),
    ],
)
def test_gamma_stays_wherever_it_could_change_the_best_policy(episodes):
    assert gamma_after(*episodes) == 1


def test_wider_gaps_take_from_an_action_what_it_lags_behind_the_best_legal_one():
    values, ones = torch.tensor([[9.0, 5.0, 1.0]] * 3), torch.ones(3)
    mask = torch.tensor([[True, True, True], [True, True, True], [False, True, True]])
    batch = Tensors(values, torch.tensor([0, 2, 2]), ones, values + 1, ones / 2, ones)
    networks = [torch.nn.Identity()] * 2
    head = Head(settings_for(DEEP).agent)
    found = WiderGaps(TargetRule()).targets(batch.with_extras({LEGAL: mask}), head, *networks)
    assert found.tolist() == [6, 6 - 0.75 * 8, 6 - 0.75 * 4]


@pytest.mark.parametrize(("clock", "whole"), [(75, 21), (150, 2)])  # 26% and 2% of 80 episodes.
def test_under_haste_ever_fewer_turns_seek_to_the_end_and_the_others_are_not_cut(clock, whole):
    learner, obs = learner_for(DEEP), np.zeros((1, 4), np.float32)
    learner.outlook = lambda _: np.array([[[1e6, 0.0]], [[0.0, 1.0]]])  # No promise is worth 1e6.
    learner.scaling.flat, learner.haste.loops = False, True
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
    learner, found = learner_for(DEEP), []
    learner.outlook = lambda _: np.array([[[0.0, 0.0]], [[0.0, 1.0]]])
    explorer = learner.build_explorer(settings_for(DEEP), 0)
    for place in 1, 2, 1, 3, 1:
        explorer.act(np.full((1, 4), place, np.float32), 1)
        found.append(learner.haste.loops)
    assert found == [False, False, False, False, True]


@pytest.mark.parametrize(("job", "widens"), [("", True), ("agent.munchausen=true", False)])
def test_gaps_widen_once_play_loops_unless_the_rule_widens_them_itself(job, widens):
    learner = learner_for(job := f"{DEEP} {job}")
    batch, found = random_batch(job, np.random.default_rng(0)), []
    for learner.haste.loops in False, True:
        found.append(learner.update(batch, lr=0.0).tolist())
    assert (found[0] != found[1]) == widens


@pytest.mark.parametrize(("fence", "promise"), [(0.5, 1), (2.0, 0)])
def test_the_guide_leads_back_to_a_reward_that_has_yet_to_recur(fence, promise):
    learner, batch = learner_for(DEEP), random_batch(DEEP, np.random.default_rng(0))
    batch.reward[:], batch.discount[:], learner.scaling.fence[2] = 1, 0, fence
    for _ in range(40):
        learner.update(batch, lr=0.05)
    learner.counts.of = lambda rows: np.full((len(rows), 2), 100.0)
    assert learner.outlook(batch.obs)[1][range(8), batch.action] == pytest.approx(promise, abs=0.1)
