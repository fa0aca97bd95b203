"""The audit catches a wrong program, passes a right one, and leaves no trace."""

import numpy as np
import pytest
import torch
from helpers import final_state, plain, train
from own_code import batch_of, learner_with, network_with
from torch import nn

import per_dqn
from per_dqn.agents import DQN
from per_dqn.fused import arithmetic, backend, operations, pipeline
from per_dqn.fused.audit import Auditor, Verdict
from per_dqn.fused.graph import where

SINE = network_with(lambda self, x, obs: x.tanh() + obs.sin().sum(1, True))


@pytest.fixture
def audits(monkeypatch):
    """The number of each update that was audited, and the verdicts on acting."""
    found, audit = {True: [], False: []}, Auditor.audit

    def noting(self):
        verdict, compiled = audit(self), self._compiled
        found[compiled.learns].append(compiled.learner.updates if compiled.learns else verdict)
        return verdict

    monkeypatch.setattr(Auditor, "audit", noting)
    return found


@pytest.fixture
def wrong_past_40(monkeypatch):
    """The machine code for a sine, in kernels that no cache has yet."""
    right = arithmetic.Arithmetic.op

    def op(self, name, x, *others):
        result = right(self, name, x, *others)
        return self._where(right(self, "less", x, 40.0), result, x) if name == "sin" else result

    monkeypatch.setattr(arithmetic.Arithmetic, "op", op)
    monkeypatch.setattr(pipeline, "_COMPILER", f"{pipeline._COMPILER}, with a wrong sine")


def test_a_kernel_that_is_wrong_on_some_data_is_caught_and_its_updates_undone(wrong_past_40):
    warnings = []
    learner, twin = learner_with("fused", SINE, warn=warnings.append), learner_with("torch", SINE)
    for number in range(1, 17):
        batch = batch_of(number, (1, 2) if number <= 8 else (1, 45))
        learner.update(batch, 0.01)
        if learner.fallback:
            break
    # Every third update copies the target, and is another program. Its audits are at 3, 6 and 12.
    assert (number, learner.backend, len(warnings)) == (12, "torch", 1)
    assert "update 12 differs" in warnings[0]
    assert "<lambda> (test_audit.py:" in warnings[0]
    assert "back to update 6," in warnings[0]
    for number in range(1, 7):
        twin.update(batch_of(number, (1, 2)), 0.01)
    twin.updates = 11
    twin.update(batch, 0.01)
    torch.testing.assert_close(*(x.networks.state_dict() for x in (learner, twin)))


def test_acting_is_audited_by_its_values_and_not_only_its_choice(monkeypatch):
    def shifted(*given, **options):
        return operations._product_plus(*given, **options) + 0.01

    monkeypatch.setitem(operations.OPERATIONS, "addmm", shifted)
    learner = learner_with("fused", network_with(lambda self, x, obs: 0 * x))
    learner.act([np.ones(3, "f")])
    assert "acting differs" in learner.fallback


FAULTS = {
    "a gradient": ("tanh_backward", lambda slope, y: slope * (1.05 - y * y)),
    "the optimiser": ("rsqrt", lambda x: 1.02 / operations.sqrt(x)),
    "a NaN": ("tanh", lambda x: where(x > 0, np.nan, x)),
    "the errors": ("abs", lambda x: x),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_at_the_first_update_leaves_torchs_very_bits(name, monkeypatch):
    monkeypatch.setitem(operations.OPERATIONS, *FAULTS[name])
    learners = learner_with("fused"), learner_with("torch")
    errors = [
        learner.update(batch_of(0)._replace(reward=-batch_of(0).reward), 0.01)
        for learner in learners
    ]
    assert "update 1 differs" in learners[0].fallback
    first, second = (plain(learner.state_dict() | {"fallback": 0}) for learner in learners)
    assert (first, plain(errors[0])) == (second, plain(errors[1]))


def test_a_buffer_that_changes_otherwise_is_caught(monkeypatch):
    monkeypatch.setitem(operations.OPERATIONS, "cos", lambda x: x)
    network = network_with(lambda self, x, obs: (self.k.copy_(obs.sum().cos()), x)[1])
    learner = learner_with("fused", network)
    learner.update(batch_of(0), 0.01)
    assert "update 1 differs" in learner.fallback


def test_python_that_tells_the_two_apart_is_caught():
    class Telling(DQN):
        def step(self, batch, lr):
            return super().step(batch, lr if isinstance(lr, float) else 2 * lr)

    learner = learner_with("fused", agent=Telling)
    learner.update(batch_of(0), 0.01)
    assert "update 1 differs" in learner.fallback


def test_a_result_that_is_not_finite_is_no_evidence(audits, wrong_past_40):
    learner = learner_with(
        "fused",
        network_with(lambda self, x, obs: x + obs.log().sum(1, True) + obs.sin().sum(1, True)),
    )
    for _ in range(6):
        learner.act([np.float32([-1, 45, 45])])
    learner.act([np.float32([1, 45, 45])])
    assert audits[False] == [Verdict.NO_EVIDENCE] * 6 + [Verdict.DIFFERS]


def test_audits_come_at_doubling_intervals_and_after_each_recompilation(audits, monkeypatch):
    monkeypatch.setattr(backend, "_LONGEST_UNAUDITED", 32)
    learner, batch = learner_with("torch"), batch_of(0)
    learner.target_updates[0].every = 1  # So that there is one program.
    backend.fuse(learner)
    for number in range(1, 130):
        if number == 100:
            learner.online.first.requires_grad_(False)
        learner.update(batch, 0.001)
    assert audits[True] == [1, 2, 4, 8, 16, 32, 64, 96, 100]


class Rough(nn.Sequential):
    """The first bias has a true gradient of 0, and the two values tie but for rounding."""

    def __init__(self, input_shape, outputs):
        layers = (
            nn.Linear(input_shape[0], 16),
            nn.BatchNorm1d(16),
            nn.ReLU(),
            nn.Linear(16, outputs),
        )
        super().__init__(*layers)

    def forward(self, obs):
        values = super().forward(obs)
        return torch.stack([values.sum(1) * 3, (3 * values).sum(1)], 1)


def test_rounding_raises_no_alarm(monkeypatch):
    monkeypatch.setattr(backend, "_LONGEST_UNAUDITED", 1)
    learner = learner_with("fused", Rough)
    learner.optimizers["policy"].eps = 1e-12
    for number in range(15):
        learner.update(batch := batch_of(number), 0.01)
        learner.act(list(batch.obs))
    assert learner.fallback is None


def test_rounding_before_the_first_weight_raises_no_alarm():
    def standardised(self, x, obs):
        return x + ((obs - obs.mean(1, True)) / (obs.std(1, keepdim=True) + 1e-8))[:, :1]

    learner = learner_with("fused", network_with(standardised))
    learner.update(batch_of(0, [7.7]), 0.01)
    assert learner.fallback is None


class Counted(nn.Sequential):
    def __init__(self, input_shape, outputs):
        super().__init__(nn.Linear(input_shape[0], 6), nn.Dropout(0.2), nn.Linear(6, outputs))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, obs):
        self.calls += 1
        return super().forward(obs) + 0.1 * torch.randn(2)


def test_a_run_has_the_same_bits_with_audits_and_without(monkeypatch):
    states = []
    for audits_all in True, False:
        monkeypatch.setattr(backend, "_LONGEST_UNAUDITED", 1 if audits_all else 99)
        if not audits_all:
            monkeypatch.setattr(Auditor, "audit", lambda self: Verdict.AGREES)
        run = train("steps=90 backend=fused", network=Counted)
        states.append(final_state(run.run_dir))
        assert run.summary["backend"] == "fused"
    assert states[0] == states[1]


def test_a_mismatch_in_a_run_is_said_recorded_and_kept_on_resuming(monkeypatch, capsys):
    job = "train.horizon=200 backend=auto env=Pendulum-v1 agent=td3"
    with monkeypatch.context() as patch:
        patch.setitem(operations.OPERATIONS, "tanh_backward", lambda slope, y: 2 * slope)
        whole, broken = (train(f"steps={steps} {job}") for steps in (200, 120))
    assert "goes on with backend=torch: the compiled update 2 differs" in capsys.readouterr().err
    resumed = per_dqn.train(resume=broken.run_dir, steps=200, quiet=True)
    assert "update 2 differs" in capsys.readouterr().err
    assert "the gradient of GreedyActor.forward" in resumed.summary["fallback"]
    assert final_state(resumed.run_dir) == final_state(whole.run_dir)
