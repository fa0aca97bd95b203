"""Going on from a policy must not spoil it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import TINY, events, final_state, shorten_the_trial, stored_column, train

import per_dqn
from per_dqn.adapt.endings import Endings
from per_dqn.errors import SettingsError
from per_dqn.run.folder import RunFolder

TANK = "env=plants:Tank-v0"
LONG = "steps=1400 replay.capacity=1400 train.every=20"  # Past the first refit that is allowed.
READINGS = np.random.default_rng(0).normal([50, 0], [20, 1], (200, 2)).astype(np.float32)


def responses(run, readings=READINGS):
    """The actions along one episode, which a memory hears the rewards of."""
    policy = per_dqn.load_policy(run, "last")
    return np.array([policy.act(row, reward=-abs(row[0] - 50)) for row in readings])


def scaling_of(run):
    return {
        name: np.array(each) for name, each in RunFolder(run).read_policy("last")["scaling"].items()
    }


def agent_of(run_dir):
    return yaml.safe_load(Path(run_dir, "config.yaml").read_text())["agent"]


def explorer_of(run):
    with RunFolder(run).read_checkpoint() as stored:
        state = stored["trainer"]["collector"]["explorer"]
        return state | {"tried": state["counts"]["tables"][-1].sum()}


class StopAtStep(per_dqn.Callback):
    def on_log(self, step, scalars):
        return step >= 100


@pytest.mark.parametrize(
    ("job", "changes"),
    [
        ("", "train.learning_starts=0"),
        ("", "train.learning_starts=200 +env_kwargs.hums=true"),
        ("memory=true recurrent.size=4 recurrent.length=8", "+env_kwargs.spread=300"),
        ("+env_kwargs.continuous=true", "train.learning_starts=0 +env_kwargs.hums=true"),
        ("+env_kwargs.continuous=true agent=td3", "+env_kwargs.unit=1000"),
    ],
)
def test_without_learning_no_action_changes(job, changes):
    source = train(f"{TANK} {job} agent.lr=0.01")
    heir = train(f"{TANK} {job} {LONG} {changes} agent.lr=1e-12 seed=1", init_from=source)
    np.testing.assert_allclose(responses(heir), responses(source), atol=1e-6)
    np.testing.assert_equal(scaling_of(heir), scaling_of(source))


@pytest.mark.parametrize(("first", "then"), [("auto", "false"), ("false", "auto")])
def test_the_activation_stays_whichever_run_has_a_control_variate(first, then, monkeypatch):
    shorten_the_trial(monkeypatch.setattr)
    job = f"env=tasks:Market-v0 +env_kwargs.noise=1 {LONG} agent.epsilon_end=1"
    source = train(f"{job} agent.remove_luck={first}")
    heir = train(f"{job} agent.remove_luck={then} agent.lr=1e-12", init_from=source)
    policies = [per_dqn.load_policy(run, "last") for run in (source, heir)]
    smooth = {each.smooth for p in policies for each in p.modules() if hasattr(each, "smooth")}
    assert smooth == {first == "auto"}
    assert heir.summary["algorithm"]["agent.n_step"] == 5


def test_a_scaling_stays_for_calmer_data_and_follows_a_sensor_that_wakes():
    source = train(TANK)
    job = f"{TANK} {LONG} agent.lr=0.01 +env_kwargs.spread=2 +env_kwargs.hums=true"
    before, after = scaling_of(source), scaling_of(train(job, init_from=source))
    assert (after["centre"][0], after["gain"][0]) == (before["centre"][0], before["gain"][0])
    assert (before["gain"][1], after["gain"][1]) == (0, pytest.approx(1, rel=0.1))


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_a_scaling_follows_a_task_in_other_units(unit):
    heir = train(f"{TANK} {LONG} agent.lr=0.01 +env_kwargs.unit={unit}", init_from=train(TANK))
    scaling = scaling_of(heir)
    scaled = (stored_column(heir, "obs")[:, 0] - scaling["centre"][0]) * scaling["gain"][0]
    assert 0.2 < scaled.std() < 5
    assert abs(scaled.mean()) < 15


@pytest.mark.parametrize(
    ("first", "then", "epsilon", "hold_fraction"),
    [
        ("", "", 0.05, 0),
        ("agent.epsilon_end=0.01 agent.hold_fraction=null", "", 0.01, None),
        ("steps=2000", "", 1 - 0.95 * 100 / 200, 100 / 300),  # Stopped at step 100.
        ("", "agent.epsilon_start=1.0 agent.hold_fraction=0.1", 1, 0.1),
        ("", "agent.epsilon_end=0.5", 0.5, 0),
        ("env=CartPole-v1 agent.epsilon_end=0.1", "env=CartPole-v1", 0.1, 0),
    ],
)
def test_exploration_goes_on_from_where_it_ended(first, then, epsilon, hold_fraction):
    source = train(f"{TANK} {first}", callbacks=[StopAtStep()])
    heir = train(f"{TANK} log.every=1 agent.epsilon_fraction=1 {then}", init_from=source)
    assert events(heir.run_dir)["train/epsilon"][0][1] == pytest.approx(epsilon, abs=0.004)
    assert agent_of(heir.run_dir)["hold_fraction"] == pytest.approx(hold_fraction, abs=1e-5)


def test_an_actor_keeps_its_noise_and_takes_no_random_steps():
    job = f"{TANK} +env_kwargs.continuous=true agent=td3"
    source = train(f"{job} agent.exploration_noise=0")
    heir = train(f"{job} steps=50", init_from=source)
    wanted = responses(source, stored_column(heir, "obs"))
    np.testing.assert_allclose(stored_column(heir, "action") + 1, wanted, atol=1e-5)


@pytest.mark.parametrize("memory", ["", "memory=true recurrent.size=4 recurrent.length=8"])
def test_deep_exploration_remembers_what_was_tried(memory):
    job = f"env=plants:Safe-v0 explore=deep {memory}"
    heir = train(f"{job} steps=20", init_from=train(f"{job} steps=60 train.horizon=120"))
    assert (explorer_of(heir)["tried"], explorer_of(heir)["head_start"]) == (80, 0.5)


@pytest.mark.parametrize(("allowed", "way"), [(True, 2), (False, 0)])
def test_a_lower_discount_is_inherited_where_it_is_allowed(allowed, way):
    source, heir = Endings(True, 1, print), Endings(allowed, 3, print)
    source.loops = True
    for reward in 0.0, 1.0:
        source.paid(1, 0, reward)
    source.ended(1, 0)
    heir.inherit(source.state_dict())
    heir.paid(1, 2, 0.0)
    assert heir.shortest_way == way


@pytest.mark.parametrize("stop", [40, 600])
def test_an_heir_resumes_exactly_without_its_source(stop):
    source = train(f"{TANK} steps=2000", callbacks=[StopAtStep()])
    job = f"{TANK} {LONG} train.horizon=1400 agent.lr=0.01 +env_kwargs.spread=2"
    whole, part = train(job, init_from=source), train(f"{job} steps={stop}", init_from=source)
    shutil.rmtree(source.run_dir)
    per_dqn.train(resume=part, steps=1400, quiet=True)
    assert final_state(part.run_dir) == final_state(whole.run_dir)


def test_a_sweeps_job_is_recognised_though_its_source_has_gone_on(cli):
    source = train(f"{TANK} steps=100 train.horizon=2000")
    sweep = f"-m {TINY} {TANK} steps=60 seed=0,1 init_from={source.run_dir} hydra.sweep.dir=sweep"
    assert cli(*sweep.split())[0] == 0
    per_dqn.train(resume=source, steps=150, quiet=True)
    assert cli(*sweep.split())[0] == 0
    jobs = [path.parent for path in Path("sweep").glob("*/config.yaml")]
    assert [agent_of(job)["epsilon_start"] for job in jobs] == [0.525] * 2


@pytest.mark.parametrize(
    ("job", "agent"),
    [
        ("agent.atoms=5", "rainbow"),
        ("env=Pendulum-v1", "ddpg"),
        ("env=Pendulum-v1", "td3"),
    ],
)
def test_the_agent_is_the_sources_unless_it_is_given(job, agent):
    source = train(f"{job} agent={agent} steps=1")
    assert train(f"{job} steps=1", init_from=source).summary["agent"] == agent


def test_a_source_with_the_other_kind_of_actions_is_named_as_the_cause():
    with pytest.raises(SettingsError, match="learned discrete actions, and this task's are contin"):
        train("env=Pendulum-v1", init_from=train("steps=1"))
