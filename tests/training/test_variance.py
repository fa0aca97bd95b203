import numpy as np
import pytest
from helpers import events, final_state, train
from torch import nn

from per_dqn.training import variance
from per_dqn.training.variance import CEILING, GAIN, gain_and_ceiling

ERRORS = np.array([1.0, 1, 1, 5])  # Their mean square is 7, and their mean 2.


@pytest.mark.parametrize(
    ("chances", "gain"),
    [
        ([1, 1, 1, 1], 1),
        (ERRORS / 2, 7 / 4),
        ([1.25, 1.25, 1.25, 0.25], 7 / 25.6),
        ([2, 1, 1, 0], 0),
    ],
    ids=["uniform", "exact", "the large error starves", "and is never drawn"],
)
def test_the_gain_and_its_ceiling_by_hand(chances, gain):
    found = gain_and_ceiling(ERRORS, np.array(chances, float))
    assert found == pytest.approx({GAIN: gain, CEILING: 7 / 4})


def test_errors_that_are_all_0_have_no_gain():
    assert gain_and_ceiling(np.zeros(3), np.ones(3)) == {}


class Counting(nn.Linear):
    def __init__(self, shape, outputs):
        super().__init__(shape[0], outputs)
        self.register_buffer("calls", self.bias.detach().new_zeros(()))

    def forward(self, obs):
        return super().forward(obs) + 1e-3 * self.calls.add_(1)


@pytest.mark.parametrize(
    "job",
    [
        "agent=rainbow backend=auto",
        "env=Pendulum-v1",
        "memory=true recurrent.length=8 replay=rank",
        f"network._target_={__name__}.Counting",
    ],
)
def test_a_run_logs_both_and_is_the_same_without(job, monkeypatch):
    monkeypatch.setattr(variance, "_UPDATES_BETWEEN", 20)
    run = train(job)
    for tag in GAIN, CEILING:
        assert [step for step, _ in events(run.run_dir)[tag]] == [100, 200, 300]
    monkeypatch.setattr(variance, "measure", lambda *_: {})
    assert final_state(train(job).run_dir) == final_state(run.run_dir)


def test_uniform_replay_gains_nothing_whatever_the_ceiling():
    found = events(train("replay=uniform").run_dir)
    assert found[GAIN][-1][1] == pytest.approx(1)
    assert found[CEILING][-1][1] > 1
