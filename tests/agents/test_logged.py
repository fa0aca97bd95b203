import pytest
from helpers import curves_of, train

import per_dqn
from per_dqn.agents import DQN
from per_dqn.errors import SettingsError


class Logging(DQN):
    name = "mine/size, in rows"

    def assess(self, batch):
        self.log(self.name, len(batch.obs))
        self.log("weight", batch.weights)
        return super().assess(batch)

    def step(self, batch, lr):
        if self.due(2):
            self.log("rate", lr)
        return super().step(batch, lr)


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_a_curve_is_the_mean_of_what_a_loss_logged_and_resumes_exactly(backend):
    job = f"backend={backend} replay=uniform train.horizon=300 checkpoint.every=150 train.every=2"
    whole = train(job, agent=Logging)
    curves = curves_of(whole.run_dir)
    assert whole.summary["backend"] == backend
    assert curves[Logging.name] == [(100, 8), (200, 8), (300, 8)]
    assert {value for _, value in curves["weight"]} == {1}
    # Every second update of the last hundred steps: at 202, 206, ... 298.
    assert curves["rate"][-1] == (300, pytest.approx(1.5e-3 * (1 - 250 / 300)))

    for path in whole.run_dir / "summary.json", *whole.run_dir.glob("checkpoints/*300.npz"):
        path.unlink()
    per_dqn.train(resume=whole, quiet=True)
    assert curves_of(whole.run_dir) == curves


def test_a_curve_of_ours_is_not_overwritten(monkeypatch):
    monkeypatch.setattr(Logging, "name", "train/loss")
    with pytest.raises(SettingsError, match="no curve of ours"):
        train(agent=Logging)
