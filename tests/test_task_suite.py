import numpy as np
import pytest
from helpers import ROOT


@pytest.fixture(autouse=True)
def _with_the_scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")


def test_the_exact_return_is_the_mean_of_played_ones_and_the_optimum_scores_one():
    from task_suite import make, scoring, tabulated
    from task_suite.noisy import HomeBattery

    env, returns = make("HomeBattery"), []
    for seed in range(100):
        env.reset(seed=seed)
        returns.append(sum(env.step(env.reference())[1] for _ in range(env.limit)))
    rule, best = scoring.yardsticks("HomeBattery")
    assert np.mean(returns) == pytest.approx(best, abs=3 * np.std(returns) / 10)
    assert rule < best

    def optimal(obs):
        states = np.ravel_multi_index(np.int64(obs[:, :3] * [2, 1, 1]).T, HomeBattery.sizes)
        return tabulated.best_plan(HomeBattery)(168 - int(obs[0, 8]), states)

    assert scoring.score("HomeBattery", optimal) == pytest.approx(1)
