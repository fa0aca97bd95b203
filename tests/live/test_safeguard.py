"""Who may act, on returns whose truth is known."""

import itertools

import numpy as np
import pytest

from per_dqn.live.journal import Step
from per_dqn.live.safeguard import Safeguard


def play(lead, trials, noise=1.0, length=100, endless=False, forgotten=False):
    """What it said, and who played each trial. `lead` takes the trial's number."""
    said, players, rng = [], [], np.random.default_rng(0)
    safeguard, steps = Safeguard(lambda _, news, warns: said.append(news)), itertools.count(1)
    for trial in range(trials):
        starting = trial % (safeguard.turns + 1) == 0
        reward = (noise * rng.normal() + lead(trial) * (not starting)) / length
        for place in range(1, length + 1):
            step, over = next(steps), place == length and not (endless or forgotten)
            made = Step(
                0, step if endless else place, reward, over, over, False, starting, *[0] * 6
            )
            safeguard.note(step, made)
        players.append(starting)
        state, safeguard = safeguard.state_dict(), Safeguard(safeguard._tell)
        safeguard.load_state_dict(state)
    return said, np.array(players)


@pytest.mark.parametrize("noise", [0, 1])
def test_a_worse_policy_rests_for_longer_each_time(noise):
    said, starting = play(lambda _: -20, 200, noise)
    assert said[0].startswith("going back to the starting policy")
    rests = [len([*run]) for is_start, run in itertools.groupby(starting) if is_start]
    assert [rest // 10 * 10 for rest in rests if rest > 2][:3] == [20, 40, 80]
    assert (~starting).sum() == 16


def test_a_better_policy_takes_over_until_it_collapses():
    said, starting = play(lambda trial: 20 if trial < 100 else -20, 125)
    assert ["is better" in said[0], "going back" in said[1]] == [True, True]
    assert starting[20:100].mean() == 0.1
    assert starting[106:].all()


def test_a_system_without_episodes_is_judged_in_stretches():
    said, _ = play(lambda _: -20, 8, length=1000, endless=True)
    assert "over the last 4 trials" in said[0]


def test_episodes_that_are_forgotten_are_judged_like_the_others():
    assert play(lambda _: -20, 9, forgotten=True)[0] == play(lambda _: -20, 8)[0] != []


def test_an_equal_policy_on_a_plant_without_noise_stays_on_trial():
    assert play(lambda _: 0, 40, noise=0)[0] == []


@pytest.mark.parametrize(("steps", "memory"), [(100_000, 1000), (2000, 100)])
def test_the_learning_policy_follows_the_parameters_by_steps_however_often_it_is_asked(
    steps, memory
):
    def policy(step, value):
        return {"step": step, "weights": dict.fromkeys(["w", "buffer"], np.full(2, value, "f"))}

    for visits in [memory], [1, memory // 2, memory, memory]:
        safeguard = Safeguard(print)
        safeguard.follow(policy(0, 1), ["w"], steps)
        for step in visits:
            found = safeguard.follow(policy(step, 3), ["w"], steps)["weights"]
        np.testing.assert_allclose(found["w"], np.full(2, 3 - 2 / np.e, "f"), 1e-6, strict=True)
        assert found["buffer"].tolist() == [3, 3]
