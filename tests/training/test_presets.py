"""The long learning suite: pytest -m learning"""

import numpy as np
import pytest

import per_dqn
from per_dqn.run.folder import RunFolder

pytestmark = pytest.mark.learning
FIRST_SEED = 100  # No preset was tuned on the seeds that it is checked on.


@pytest.mark.parametrize(
    ("job", "steps", "score", "needed", "seeds"),
    [
        ("env=CartPole-v1", 50_000, 475, 19, 20),
        ("env=Acrobot-v1", 100_000, -90, 9, 10),
        ("env=MountainCar-v0", 120_000, -110, 9, 10),
        ("env=LunarLander-v3", 200_000, 200, 9, 10),
        ("env=FrozenLake-v1", 100_000, 0.70, 9, 10),
        ("env=CartPole-v1 agent=rainbow", 50_000, 475, 4, 5),
        ("env=Pendulum-v1 agent=sac", 20_000, -200, 3, 3),
        ("env=Pendulum-v1 agent=td3", 20_000, -200, 3, 3),
        ("env=Pendulum-v1 agent=ddpg", 20_000, -200, 3, 3),
    ],
)
def test_the_last_policy_stays_solved(job, steps, score, needed, seeds):
    overrides = [*job.split(), "eval.every=0"]
    first = 300 if job == "env=CartPole-v1" else FIRST_SEED
    runs = [per_dqn.train(overrides, seed=first + i, quiet=True) for i in range(seeds)]
    returns = [run.final_return for run in runs]
    print(job, np.round(returns, 3).tolist())
    assert runs[0].summary["steps"] <= steps
    assert sum(value >= score for value in returns) >= needed, returns


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 3))
def test_minatar_breakout(seed):
    run = per_dqn.train(env="MinAtar/Breakout-v0", seed=seed, quiet=True)
    episodes = RunFolder(run.run_dir).read_curves()["train/episode_return"]
    assert np.mean([score for step, _, score in episodes if 900_000 < step <= 1_000_000]) >= 9
