"""An edit to the Python takes effect, and the run says why it is not fused."""

import inspect
import pkgutil
import runpy
import shutil
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, final_state, finish, learner_for, random_batch, settings_for, start

import per_dqn
from per_dqn.agents import DQN, SAC
from per_dqn.errors import SettingsError
from per_dqn.experiment.backend import choose_backend
from per_dqn.fused import digests

SMALL = "network.hidden=[8] agent.batch_size=8"
PENDULUM = "env=Pendulum-v1 agent="


@pytest.fixture
def edit(monkeypatch):
    """Gives a function the code of an edited copy of its source, under its own name and module."""

    def apply(path, old, new):
        function = inspect.unwrap(pkgutil.resolve_name(f"per_dqn.{path}"))
        source = textwrap.dedent(inspect.getsource(function))
        assert old in source
        indent = "    " * function.__qualname__.count(".")
        copy = Path(f"edited_{function.__name__}.py").resolve()
        copy.write_text(
            "if True:\n" * bool(indent) + textwrap.indent(source.replace(old, new), indent)
        )
        edited = runpy.run_path(str(copy), dict(function.__globals__))[function.__name__]
        monkeypatch.setattr(function, "__code__", inspect.unwrap(edited).__code__)

    return apply


def chosen(job):
    learner = learner_for(f"{SMALL} {job} backend=torch")
    return learner, choose_backend(settings_for(f"{SMALL} {job}"), learner)


def test_the_digests_are_those_of_the_code():
    for key, functions in digests.KNOWN.items():
        found = {f: digests.digest(getattr(pkgutil.resolve_name(key), f)) for f in functions}
        assert found == functions, "follow the edit in fused/, then run scripts/renew_digests.py"


@pytest.mark.parametrize(
    "job",
    ["agent=rainbow", "agent.munchausen=true demos=unread", f"{PENDULUM}sac", f"{PENDULUM}td3"],
)
def test_every_function_that_the_twin_bypasses_has_a_digest(job):
    learner = learner_for(f"{SMALL} {job} normalize.values=true agent.target_every=1 backend=torch")
    batch, called = random_batch(f"{SMALL} {job}", np.random.default_rng(0)), set()
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code))
    try:
        for _ in range(2):
            learner.update(batch, 0.0)
        getattr(learner, "explore", learner.act)(batch.obs)
    finally:
        sys.setprofile(None)
    listed = {
        inspect.unwrap(getattr(pkgutil.resolve_name(key), name)).__code__
        for key, functions in digests.KNOWN.items()
        for name in functions
    }
    ours = [c for c in called - listed if Path(c.co_filename).parent.name in ("agents", "networks")]
    assert {code.co_qualname for code in ours if "<" not in code.co_qualname} == {"Learner.note"}


def test_a_learning_rate_edited_to_zero_stops_learning(edit, capsys):
    edit("agents.dqn:DQN.step", "minimize(loss, lr)", "minimize(loss, 0.0)")
    runs = [per_dqn.train([*TINY.split(), f"steps={steps}"]) for steps in (10, 100)]
    assert "Backend: torch (DQN.step has been edited)" in capsys.readouterr().out
    first, last = (final_state(run.run_dir)["learner"] for run in runs)
    assert (first["updates"], last["updates"]) == (0, 25)
    assert first["networks"] == last["networks"]


@pytest.mark.parametrize(
    ("job", "path", "old", "new"),
    [
        ("", "agents.dqn:DQN.assess", "head = self.head", "head = print() or self.head"),
        ("", "agents.heads:Head.targets", "predictions)", "predictions).clamp(max=1e9)"),
        ("agent=rainbow", "agents.losses:project", "last - 1", "last - 2"),
        ("agent.double=true", "agents.target_rules:Double.picker", "next_obs", "obs"),
        ("agent.munchausen=true", "agents.munchausen:Munchausen.targets", "+ bonus", "- bonus"),
        (f"{PENDULUM}sac", "agents.actor_critic:SAC._explore", ".tanh()", ".sin()"),
        (f"{PENDULUM}td3", "agents.actor_critic:TD3.step", "amax(0)", "mean(0)"),
        (f"{PENDULUM}ddpg", "agents.follower:Follower.follow", "self._tau)", "0.5)"),
    ],
)
def test_any_edit_leaves_the_agent_on_torch(job, path, old, new, edit):
    edit(path, old, new)
    learner, reason = chosen(job)
    assert learner.backend == "torch"
    assert f"{path.replace(':', '.')} has been edited".endswith(reason)


def test_a_comment_and_another_agents_edit_change_nothing(edit):
    edit("agents.dqn:DQN.step", "    return", "\n    # All done.\n    return")
    edit("agents.actor_critic:SAC._value", "value -", "value +")
    assert chosen("")[0].backend == "fused"


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("per_dqn.agents.DQN.step", lambda *_: None, "DQN.step has been edited"),
        ("per_dqn.agents.learner.upload", print, "learner.upload has been edited"),
        ("per_dqn.agents.adam.BETA1", 0.5, "trial updates differ"),
        ("torch.nn.ReLU.forward", lambda _, x: x.clamp(0, 0.5), "trial updates differ"),
    ],
)
def test_a_patch_is_noticed(name, value, reason, monkeypatch):
    monkeypatch.setattr(name, value)
    with pytest.raises(SettingsError, match=reason):
        learner_for(f"{SMALL} backend=fused")


def test_auto_takes_torch_where_the_tiles_would_be_mostly_padding(monkeypatch):
    monkeypatch.setattr("per_dqn.fused.twin._DISPATCH", 0)
    assert chosen("agent.batch_size=32")[0].backend == "fused"
    learner, reason = chosen("agent.batch_size=2")
    assert (learner.backend, reason[:14]) == ("torch", "the faster one")
    assert chosen("agent.batch_size=2 backend=fused")[0].backend == "fused"


class PunishesTheEnd(DQN):
    def assess(self, batch):
        return super().assess(batch._replace(reward=batch.reward - (batch.discount == 0) * 1e4))


class CapsLargeRewards(SAC):
    def step(self, batch, lr):
        return super().step(batch._replace(reward=batch.reward.clamp(max=100)), lr)


@pytest.mark.parametrize(
    ("kind", "job", "error"),
    [(PunishesTheEnd, "", 1e6 - 1e4), (CapsLargeRewards, f"{PENDULUM}sac", 100)],
)
def test_a_subclass_that_differs_on_rare_rows_runs_on_torch(kind, job, error):
    settings, task = settings_for(f"{SMALL} {job}"), chosen(job)[0].task
    learner = kind(settings, task, torch.device("cpu"))
    assert f"{kind.__name__} is a class of your own" in choose_backend(settings, learner)
    batch = random_batch(f"{SMALL} {job}", np.random.default_rng(0))
    batch.reward[:], batch.discount[:] = 1e6, 0
    assert learner.update(batch, 0.0) == pytest.approx(error, abs=2)


@pytest.mark.parametrize(
    "path",
    [
        "training.loop:Trainer.learn",
        "replay.buffer:PrioritizedReplayBuffer.sample",
        "replay.buffer:stratify",
        "replay.schemes:Proportional.update",
    ],
)
def test_a_patch_around_the_update_takes_effect(path, monkeypatch, capsys):
    calls, original = [], pkgutil.resolve_name(f"per_dqn.{path}")
    monkeypatch.setattr(
        f"per_dqn.{path.replace(':', '.')}", lambda *a, **k: calls.append(1) or original(*a, **k)
    )
    summary = per_dqn.train([*TINY.split(), "steps=100"]).summary
    assert f"{path.split(':')[1]} has been edited" in capsys.readouterr().out
    assert summary["backend"] == "fused"
    assert len(calls) >= summary["updates"] == 25


@pytest.mark.parametrize("name", ["jit.py", "fused/tiles.py", "fused/vectors.py", "agents/adam.py"])
def test_an_edit_to_what_a_kernel_is_built_from_changes_its_stamp(name):
    shutil.copytree(ROOT / "per_dqn", "per_dqn", ignore=shutil.ignore_patterns("__pycache__"))

    def stamp():
        return runpy.run_path("per_dqn/jit.py")["_sources_digest"]("per_dqn/fused/optimizer.py")

    before = stamp()
    assert stamp() == before
    with open(f"per_dqn/{name}", "a") as file:
        file.write("EDITED = True\n")
    assert stamp() != before


def test_a_changed_stamp_recompiles_and_an_unchanged_one_does_not():
    Path("per_dqn").mkdir()
    for name in "__init__.py", "jit.py":
        shutil.copy(ROOT / "per_dqn" / name, "per_dqn")
    Path("per_dqn/toy.py").write_text(
        "from per_dqn.jit import kernel\nfrom per_dqn.part import N\n"
        "@kernel\ndef f():\n    return N\nprint(f(), len(f.stats.cache_hits))"
    )
    for value, printed in (1, "1 0\n"), (1, "1 1\n"), (22, "22 0\n"):
        Path("per_dqn/part.py").write_text(f"N = {value}")
        assert finish(start("-m", "per_dqn.toy")) == (0, printed)


def test_torchs_decorators_are_seen_through_whatever_they_call_their_wrapper():
    def plain():
        return 1

    wrapped = torch.no_grad()(plain)
    wrapped.__code__ = wrapped.__code__.replace(co_name="renamed")
    assert digests.digest(wrapped) == digests.digest(plain)
