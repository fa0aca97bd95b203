"""The one native call gives the bits of the plain path, and gives way to a user's Python."""

import numpy as np
import pytest
import torch
from helpers import TINY, built, plain, settings_for, shorten_the_trial

import per_dqn
from per_dqn.agents import DQN
from per_dqn.agents.control_variate import Phase
from per_dqn.errors import NonFiniteError
from per_dqn.fused.table import Table
from per_dqn.replay import Field, Proportional, Stage
from per_dqn.training import native


def trained(job, natively, monkeypatch, prepare=lambda trainer: None):
    settings = settings_for(f"{TINY} backend=fused steps=700 replay.capacity=450 {job}")
    with monkeypatch.context() as patch, built(settings) as run:
        if not natively:
            patch.setattr(native, "obstacle", lambda trainer: "as the test asks")
        prepare(run.trainer)
        run.trainer.run()
        assert run.trainer.has_run_natively == natively
        assert run.trainer.learner.fallback is None
        return run.trainer, plain(run.trainer.state_dict())


JOBS = [
    "",
    "replay=uniform train.every=1 train.updates=3 agent.target_every=4",
    "replay=rank num_envs=3 agent.cut_returns=true agent.hold_zipf=2 agent.n_step=4",
    "replay=lap preprocess.clip_rewards=true",
    "replay=recency replay.capacity=7",
    "env=tasks:Doors-v0 agent.munchausen=true num_envs=2",
    "agent=rainbow agent.atoms=5 agent.epsilon_start=0 agent.epsilon_end=0.1",
    "env=tasks:Dials-v0 +env_kwargs.masked=true agent.branches=true agent.n_step=3 num_envs=2",
    "env=Pendulum-v1 agent=sac",
    "env=Pendulum-v1 agent=td3 num_envs=2",
    "env=MinAtar/Breakout-v1 network.conv=[[2,3,2]]",
]


@pytest.mark.parametrize("job", JOBS)
def test_both_paths_give_the_same_bits(job, monkeypatch):
    assert trained(job, True, monkeypatch)[1] == trained(job, False, monkeypatch)[1]


def test_both_paths_agree_as_the_control_variate_is_tried_and_turned_on(monkeypatch):
    shorten_the_trial(monkeypatch.setattr)
    job = "env=tasks:Market-v0 +env_kwargs.noise=1 agent.epsilon_end=0.9 steps=1300"
    (trainer, first), (_, second) = (trained(job, path, monkeypatch) for path in (True, False))
    assert trainer.learner.control_variate.phase == Phase.ON
    assert first == second


def test_a_usual_step_is_one_native_call(monkeypatch):
    calls, init = [], Table.__init__

    def counting(self, *arguments, **options):
        init(self, *arguments, **options)
        run = self.run
        self.run = lambda: calls.append(1) or run()

    class Watcher:
        next_step, counts = 600, []

        def visit(self, step):
            self.counts.append(len(calls))
            self.next_step = 650
            return step == 650

    monkeypatch.setattr(Table, "__init__", counting)
    settings = settings_for(f"{TINY} backend=fused steps=700 replay.capacity=999 train.every=1")
    with built(settings) as run:
        run.trainer.run(Watcher())
    assert 50 <= np.diff(Watcher.counts)[0] <= 55  # A visit, an audit or a refit splits a step.


class OwnScheme(Proportional):
    pass


class OwnField(Field):
    name = "own"

    def read(self, env):
        return 1.0


class OwnStage(Stage):
    pass


class OwnUpdate(DQN):
    def update(self, batch, lr):
        return super().update(batch, lr)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, None),
        ({"replay": OwnScheme}, "OwnScheme runs in Python"),
        ({"replay": {"fields": [OwnField]}}, "OwnField runs in Python"),
        ({"replay": {"stages": [OwnStage]}}, "OwnStage runs in Python"),
        ({"agent": OwnUpdate}, "OwnUpdate runs in Python"),
    ],
)
def test_a_users_python_takes_the_plain_path_and_the_run_says_so(settings, reason, capsys):
    run = per_dqn.train(f"{TINY} steps=80 backend=fused".split(), **settings)
    assert run.summary["path"] == ("plain" if reason else "native")
    assert (f"Path: plain ({reason})" if reason else "Path: native") in capsys.readouterr().out


class OwnAct(DQN):
    def act(self, observations, masks=None):
        with torch.no_grad():
            return self.choose(torch.tensor(np.array(observations))).tolist()


def test_a_users_way_of_acting_sees_the_update_before_it(monkeypatch):
    job = f"agent._target_={__name__}.OwnAct agent.lr=0.1 steps=300"
    assert trained(job, True, monkeypatch)[1] == trained(job, False, monkeypatch)[1]


def test_a_change_that_the_environment_makes_to_the_network_takes_effect_at_once(monkeypatch):
    def prepare(trainer):
        step, layer = trainer.collector.step, trainer.learner.online[0]
        trainer.collector.step = lambda n: (step(n), layer.requires_grad_(n < 411))

    first, second = (trained("", path, monkeypatch, prepare)[1] for path in (True, False))
    assert first == second != trained("", True, monkeypatch)[1]


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda trainer: next(trainer.learner.target.parameters()).fill_(np.nan), NonFiniteError),
        (lambda trainer: trainer.replay._storage.columns()["action"].fill(9), IndexError),
    ],
)
def test_a_failure_in_the_call_is_named_and_leaves_the_priorities_alone(spoil, error, monkeypatch):
    trainers = []

    def prepare(trainer):
        trainers.append(trainer)
        step = trainer.collector.step
        trainer.collector.step = lambda n: (step(n), n == 420 and spoil(trainer))

    with pytest.raises(error, match=r"non-finite|out of range"):
        trained("", True, monkeypatch, prepare)
    assert trainers[0].step == 420
    assert np.isfinite(trainers[0].replay.probabilities()).all()
