"""Tasks on which careless defaults learn a wrong policy. The long ones: pytest -m learning"""

import warnings
from functools import partial

import gymnasium as gym
import minari
import numpy as np
import pytest
from helpers import ROOT, events, stored_column, train
from rough_tasks import (
    Claims,
    Corridor,
    Risk,
    Sign,
    Spread,
    Store,
    Timber,
    TwoExits,
    TwoLosses,
    Wander,
)

import per_dqn
from per_dqn.config.settings import SUPPORT
from per_dqn.run.folder import RunFolder

learning = pytest.mark.learning
SEED = 200


def trained(env, steps, seed=SEED, episodes=50, **settings):
    evaluation = {"every": 0, "episodes": episodes}
    return per_dqn.train(env=env, steps=steps, seed=seed, eval=evaluation, quiet=True, **settings)


def collected(env, overrides="", **settings):
    """A run that fits its scaling, and hardly learns."""
    run = train(f"train.every=50 {overrides}", env=env, **settings)
    return run, per_dqn.load_policy(run, "last").scaling


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from task_suite.scoring import TASKS, score

    def scored(name, seed, **env_kwargs):
        run = trained(f"task_suite:{name}-v0", TASKS[name].steps, seed, env_kwargs=env_kwargs)
        return score(name, per_dqn.load_policy(run, "last").act)

    return scored


def test_a_huge_offset_on_rewards_leaves_their_differences():
    (_, plain), (_, offset) = (collected(partial(Sign, wage=wage)) for wage in (0, 1e9))
    assert offset.value[1].item() == pytest.approx(plain.value[1].item(), rel=1e-3)


@pytest.mark.parametrize(
    ("env", "overrides", "gamma"),
    [
        (Timber, "", 1),
        (Timber, "agent.gamma=0.995", 0.995),
        (lambda: gym.wrappers.TimeLimit(Timber(), 2), "", 0.995),
        (Corridor, "", 0.995),  # It ends, but nothing shows when.
    ],
)
def test_only_episodes_that_are_bound_to_end_go_undiscounted(env, overrides, gamma):
    run, scaling = collected(env, overrides)
    assert scaling.gamma == gamma
    assert (stored_column(run, "discount") == 1).any() == (gamma == 1)


@pytest.mark.parametrize("ends", [True, False])
def test_a_season_shows_the_time_and_values_count_the_weeks_left(ends):
    env = partial(Store, ends=ends, income=10_000)
    run, scaling = collected(env, "steps=600 replay.capacity=300")
    assert scaling.gamma == 1
    assert set(stored_column(run, "discount")[:250]) == {0, 1}
    weeks = np.array([0, 26, 51])
    obs = np.stack([0 * weeks, np.sin(2 * np.pi * weeks / 52), np.cos(2 * np.pi * weeks / 52)], 1)
    values = per_dqn.load_policy(run).q_values(obs).max(1)
    assert values == pytest.approx(10_000 * (52 - weeks), abs=2000)


def test_a_loss_that_was_seen_twice_counts_in_full():
    _, scaling = collected(TwoLosses, "steps=1300 agent.epsilon_end=1")
    level, lowest, _ = scaling.clipping.tolist()
    assert level + lowest < -50_000


def test_the_atoms_and_the_square_part_of_the_loss_hold_one_rare_reward():
    def pays_once():
        env = Sign(wrong_reward_at=30)
        return gym.wrappers.TransformReward(env, lambda reward: float(reward > 1))

    _, scaling = collected(pays_once, "agent=rainbow agent.n_step=1 agent.gamma=0 steps=400")
    shift, gain, _ = scaling.value.tolist()
    assert SUPPORT / 2 < (1 - shift) * gain < SUPPORT


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Acrobot-v1", "MountainCar-v0"])
def test_epsilon_never_rises_for_a_noisy_agent(env):
    run, _ = collected(env, "agent=rainbow log.every=25")
    epsilons = [value for _, value in events(run.run_dir)["train/epsilon"]]
    assert (np.diff(epsilons) <= 0).all()


def test_demonstrations_that_end_early_keep_the_cost_of_a_step_and_count_once(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    ends = [False] * 11 + [True]
    steps = {"actions": [1] * 12, "rewards": [-1.0] * 12, "truncations": [False] * 12}
    places = np.arange(13.0)[:, None]
    episode = minari.data_collector.EpisodeBuffer(observations=places, terminations=ends, **steps)
    spaces = {
        "observation_space": Corridor().observation_space,
        "action_space": Corridor.action_space,
    }
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("corridor-v0", [episode] * 5, **spaces)
    job = "demos=corridor-v0 imitation.pretrain_updates=0 agent.n_step=1 replay.capacity=100"
    run, scaling = collected(Corridor, f"{job} agent.hold_zipf=null agent.epsilon_end=1")
    _, gain, step_offset = scaling.value.tolist()
    assert gain > 0 == step_offset
    with RunFolder(run.run_dir).read_checkpoint() as state:
        assert state["trainer"]["adapter"]["survey"]["rewards"]["sums"][3, 3] <= 60 + 300


@learning
@pytest.mark.parametrize("limit", [1, 20])
def test_a_rare_large_loss_is_avoided(limit):
    policy = per_dqn.load_policy(trained(partial(Risk, limit), 50_000), "last")
    assert policy.act(np.ones(1)) == 0


@learning
@pytest.mark.parametrize(
    "fault",
    [{"wrong_reward_at": 2000}, {"dropout": range(2000, 2020)}, {"offset": 1e9}, {"wage": 1e5}],
    ids=str,
)
def test_the_sign_is_learned_despite_a_fault(fault):
    run = trained(partial(Sign, **fault), 10_000)
    assert run.final_return - 20 * fault.get("wage", 0) >= 19


@learning
@pytest.mark.parametrize("seed", range(SEED, SEED + 5))
def test_a_far_exit_that_is_reached_once_is_kept(seed):
    run = trained(TwoExits, 30_000, seed, episodes=1)
    assert run.final_return == (477 if run.summary["seen"]["high"] > 1 else 1)


@learning
@pytest.mark.parametrize("form", [{"circle": False}, {}, {"ends": False}], ids=str)
def test_a_store_buys_in_winter_and_sells_in_summer(form):
    assert trained(partial(Store, **form), 50_000, episodes=1).final_return > 55


@learning
def test_rare_large_claims_keep_their_order():
    policy = per_dqn.load_policy(trained(Claims, 50_000), "last")
    assert policy.act(np.array([[5.0], [150], [450], [650], [950]])).tolist() == [0, 0, 0, 1, 1]


@learning
def test_timber_is_left_to_grow():
    assert trained(Timber, 50_000).final_return > 235


@learning
@pytest.mark.parametrize("seed", range(SEED, SEED + 5))
def test_three_agents_spread_out(seed):
    pytest.importorskip("mpe2")
    run = trained(Spread, 50_000, seed, episodes=200)
    assert run.final_return > -24.4
    assert run.curves["train/q_value"].max() < 0


@learning
@pytest.mark.parametrize("actions", [50, 200, 1000])
def test_values_stay_within_what_the_rewards_allow(actions):
    values = trained(partial(Wander, actions), 20_000).curves["train/q_value"].dropna()
    assert values.between(-220, 20).all()


@learning
@pytest.mark.parametrize("seed", range(500, 505))
def test_without_layer_norm_it_is_the_bound_that_keeps_them_there(seed):
    def highest(bound):
        settings = {"network.layer_norm": False, "agent.bound_values": bound}
        return trained(partial(Wander, 200), 20_000, seed, **settings).curves["train/q_value"].max()

    assert highest("auto") < 1e3
    assert highest(False) > 1e6


@learning
@pytest.mark.parametrize("seed", range(SEED, SEED + 4))
def test_extending_a_short_run_recovers(seed):
    run = trained("CartPole-v1", 15_000, seed)
    assert per_dqn.train(resume=run, steps=45_000, quiet=True).final_return >= 475


@learning
@pytest.mark.parametrize("name", ["Thermostat", "Admission"])
def test_glitches_cost_almost_nothing(suite, name):
    assert suite(name, SEED, glitches=SEED) > suite(name, SEED) - 0.05


@learning
@pytest.mark.parametrize("name", ["PeakBattery", "Perishables", "CallCentre", "Dispatch"])
def test_noisy_operations_beat_the_simple_rule(suite, name):
    assert suite(name, SEED) > 0.4
