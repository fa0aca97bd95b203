"""Demonstrations help at first, and never cap the result."""

import gymnasium as gym
import numpy as np
import plants
import pytest
from helpers import final_state, learner_for, random_batch, train

import per_dqn
from per_dqn.run.folder import RunFolder
from per_dqn.run.migrate import migrate

STOCK = "env=plants:Stock-v0 demos=rule-v0 imitation.pretrain_updates=0 replay.capacity=1000"


def weight_of(run):
    with RunFolder(run).read_checkpoint() as stored:
        return float(stored["trainer"]["learner"]["tensors"]["imitation_weight"])


@pytest.mark.parametrize(("fraction", "weight"), [(0.5, 10 * 0.4**4), (0.2, 0), ("null", 10)])
def test_imitation_fades_over_its_share_of_the_run(fraction, weight):
    plants.record("Stock-v0", plants.top_up, "rule-v0", 2)
    run = train(f"{STOCK} train.horizon=1000 imitation.fraction={fraction}")
    assert weight_of(run) == pytest.approx(weight)


@pytest.mark.parametrize("job", [STOCK, "env=Pendulum-v1 demos=rule-v0 replay.capacity=1000"])
def test_the_priority_bonus_fades_too(job):
    rule = plants.top_up if job == STOCK else lambda _: np.float32([0])
    plants.record("Stock-v0" if job == STOCK else "Pendulum-v1", rule, "rule-v0", 1)
    job += " imitation.priority_bonus=1e6 steps=60 imitation.fraction="
    highest = [per_dqn.load_replay(train(job + share)).priority.max() for share in ("null", "0.5")]
    assert highest[1] < 1e4 < highest[0]


def test_a_policy_that_beats_them_ends_it_at_once_and_a_resume_is_exact():
    plants.record("Stock-v0", lambda _: 4, "rule-v0", 2)  # Even random orders do better.
    job = f"{STOCK} train.horizon=100000 agent.hold_zipf=null"
    whole, part = train(job), train(f"{job} steps=230")
    assert weight_of(whole) == 0 < 9 < weight_of(part)
    per_dqn.train(resume=part, steps=300, quiet=True)
    assert final_state(part.run_dir) == final_state(whole.run_dir)


def test_a_policy_that_is_taken_over_is_not_first_trained_to_copy_them():
    plants.record("Stock-v0", plants.top_up, "rule-v0", 2)
    job, source = "env=plants:Stock-v0 demos=rule-v0 steps=1", train("env=plants:Stock-v0")
    runs = [train(job + more, init_from=source) for more in ("", " imitation.pretrain_updates=3")]
    assert [run.summary["updates"] for run in runs] == [0, 3]


def test_the_compiled_update_follows_the_weight():
    job = "env=CartPole-v1 demos=any network.hidden=[8] agent.batch_size=8"
    batch, losses = random_batch(job, np.random.default_rng(0)), []
    learner = learner_for(f"{job} backend=fused")
    for weight in 0, 5, 10:
        learner.imitation_weight.fill_(weight)
        learner.update(batch, lr=0)
        losses.append(learner.latest_report[0])
    assert learner.backend == "fused"
    assert losses[2] - losses[1] == pytest.approx(losses[1] - losses[0], rel=1e-4)
    assert losses[1] > losses[0] + 1


def test_a_run_of_an_earlier_release_goes_on_imitating():
    stored = {"settings": {"demos": "rule-v0", "imitation": {"weight": 10.0}}}
    assert migrate(stored, 3, None)["settings"]["imitation"]["fraction"] is None


def learned(env_id, rule, steps, seed):
    demos = plants.record(env_id, rule, "rule-v0")
    run = per_dqn.train(env=f"plants:{env_id}", demos=demos, steps=steps, seed=seed, quiet=True)
    return plants.mean_return(gym.make(env_id), per_dqn.load_policy(run, "last").act)


@pytest.mark.learning
@pytest.mark.parametrize("seed", range(200, 203))
def test_a_mediocre_rule_does_not_cap_the_result(seed):
    rule = plants.mean_return(gym.make("Stock-v0"), plants.top_up)
    assert learned("Stock-v0", plants.top_up, 20_000, seed) > rule + 20


@pytest.mark.learning
@pytest.mark.parametrize("seed", range(200, 203))
def test_what_only_they_can_teach_outlasts_the_fading(seed):
    assert learned("Safe-v0", plants.combination, 10_000, seed) == 1
