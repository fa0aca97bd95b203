import pytest

from per_dqn.agents.haste import Haste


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
    assert gamma_after(*episodes) == 0.98
    assert gamma_after(*episodes, (5, 1.0)) == 0.95
    assert gamma_after(*episodes, loops=False) == 1


@pytest.mark.parametrize(
    "episodes",
    [
        pytest.param([(50, 0.0)], id="no goal yet"),
        pytest.param([(1, 0.1), (30, 1.0)], id="a larger reward lies farther"),
        pytest.param([(3, 0.9), (3, 0.2)], id="waiting may bring a better offer"),
        pytest.param([(50, 0.0), (9, 1.0), (20, 0.0)], id="there is a way to fail"),
        pytest.param([(9, 1.0), (20, -1.0)], id="or a penalty"),
        pytest.param([(9, 1.0), (20, 0.5, 0.0, 0.5)], id="a reward on the way"),
    ],
)
def test_gamma_stays_wherever_it_could_change_the_best_policy(episodes):
    assert gamma_after(*episodes) == 1
