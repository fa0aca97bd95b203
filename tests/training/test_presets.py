"""The long learning suite: pytest -m learning"""

import numpy as np
import pytest

import per_dqn

pytestmark = pytest.mark.learning
FIRST_SEED = 200  # No preset was tuned on the seeds that it is checked on.


@pytest.mark.parametrize(
    ("job", "steps", "score", "needed", "seeds"),
    [
        ("env=CartPole-v1", 50_000, 475, 9, 10),
        ("env=Acrobot-v1", 100_000, -90, 9, 10),
        ("env=MountainCar-v0", 120_000, -110, 9, 10),
        ("env=LunarLander-v3", 200_000, 200, 9, 10),
        ("env=FrozenLake-v1", 100_000, 0.70, 9, 10),
        ("env=Taxi-v4 eval.episodes=1000", 100_000, 7, 5, 5),
        ("env=CartPole-v1 agent=rainbow", 50_000, 475, 9, 10),
        ("env=Pendulum-v1 agent=sac", 20_000, -200, 5, 5),
        ("env=Pendulum-v1 agent=td3", 20_000, -200, 5, 5),
        ("env=Pendulum-v1 agent=ddpg", 20_000, -200, 5, 5),
    ],
)
def test_the_last_policy_stays_solved(job, steps, score, needed, seeds):
    overrides = [*job.split(), "eval.every=0"]
    runs = [per_dqn.train(overrides, seed=FIRST_SEED + i, quiet=True) for i in range(seeds)]
    returns = [run.final_return for run in runs]
    print(job, np.round(returns, 3).tolist())
    assert runs[0].summary["steps"] <= steps
    assert sum(value >= score for value in returns) >= needed, returns


@pytest.mark.parametrize(
    ("game", "score"),
    [("Asterix", 30), ("Breakout", 15), ("Freeway", 58), ("Seaquest", 20), ("SpaceInvaders", 100)],
)
def test_minatar(game, score):
    job = f"env=MinAtar/{game}-v1 seed=100 eval.every=0 eval.episodes=50"
    assert per_dqn.train(job.split(), quiet=True).final_return >= score


def test_hindsight_flips_fourteen_bits():
    job = "env=per_dqn.envs.examples:BitFlipping-v0 hindsight=4 seed=100 eval.episodes=100"
    assert per_dqn.train(job.split(), quiet=True).summary["success_rate"] >= 0.95
