"""memory=true and explore=deep, from collecting to a deployed policy."""

import contextlib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, TINY, built, final_state, settings_for, train
from tasks import Doors

import per_dqn
from per_dqn.agents.network_set import load_weights
from per_dqn.agents.transfer import upload
from per_dqn.errors import SettingsError
from per_dqn.inference.export import export
from per_dqn.training.collector import Collector

MEMORY = "memory=true recurrent.size=8 recurrent.length=8 recurrent.burn_in=2 agent.batch_size=32"
DOORS = "env=tasks:Doors-v0 +env_kwargs.place=obs"
SMALL = f"{MEMORY} train.every=10"

learning = pytest.mark.learning


@contextlib.contextmanager
def collected(job, steps=260):
    """A trainer whose weights and scaling have not moved while its buffer was filled."""
    settings = settings_for(f"{TINY} {SMALL} {job}")
    with built(settings) as run:
        trainer = run.trainer
        if settings.scales_values:
            trainer.learner.scaling.value[1] = 3.0
        for step in range(1, steps + 1):
            trainer.collector.step(step)
        yield trainer


@pytest.mark.parametrize(
    "job",
    [
        "presets=false num_envs=3 normalize.observations=false",
        f"{DOORS} num_envs=2 explore=deep preprocess.clip_rewards=true",
        "env=toys:Spaces-v0 +env_kwargs.obs=mixed",
        "env=toys:Endless-v0",
        pytest.param("env=toys:Spaces-v0 +env_kwargs.obs=grey backend=fused", marks=learning),
    ],
)
def test_replayed_states_equal_the_acted_ones(job):
    with collected(job) as trainer:
        for _ in range(15):
            batch = trainer.replay.sample(32)
            acted, steps = batch.state.copy(), batch.weights > 0
            batch.state[4:] = 1e3  # Only a sequence's first row may be read,
            batch.state[batch.first] = 1e3  # and not where an episode begins.
            trainer.learner.update(batch, lr=0.0)
            assert np.ptp(acted[steps], axis=0).min() > 0
            assert batch.state[steps] == pytest.approx(acted[steps], abs=1e-5)


@pytest.mark.parametrize("cuts", [True, False])
def test_errors_are_those_of_q_lambda_worked_out_step_by_step(cuts):
    job = f"{DOORS} normalize.values=false agent.n_step=4 agent.cut_returns={cuts}"
    with collected(job) as trainer, torch.no_grad():
        learner, batch = trainer.learner, trainer.replay.sample(32)
        for weights in learner.target.parameters():
            weights.add_(0.1 * torch.randn_like(weights))
        tensors = learner.prepare(upload(batch, learner.device))
        errors = learner.assess(tensors)[0].numpy()

        def values(network, rows):
            """As acting would find them, from the episode's own steps."""
            before, found = tensors.state[rows[:1]], {}
            for last, row in zip([None, *rows], rows, strict=False):
                action, reward = torch.zeros(1, 4), torch.zeros(1)
                if not batch.first[row]:
                    if last is None:
                        continue
                    action[0, batch.action[last]], reward[0] = 1, tensors.reward[last].log1p()
                outputs, before = network.step(tensors.obs[[row]], action, reward, before)
                found[row] = outputs[0].numpy()
            return found

        for column in range(4):
            rows = list(range(column, 32, 4))
            online, target = values(learner.online, rows), values(learner.target, rows)
            returns = {}
            for row in [row for row in reversed(rows) if batch.weights[row]]:
                after = row + 4
                best = np.where(batch.next_mask[row], online[after], -np.inf).argmax()
                ahead, taken = target[after][best], batch.action[after]
                if after in returns and (taken == best or not cuts):
                    ahead += 0.75 * (returns[after] - target[after][taken])
                returns[row] = batch.reward[row] + batch.discount[row] * ahead
                error = abs(returns[row] - online[row][batch.action[row]])
                assert errors[row] == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize(
    "job",
    [
        f"{SMALL} {DOORS} explore=deep num_envs=3",
        pytest.param(f"{MEMORY} {DOORS} num_envs=3 env_workers=2 backend=fused", marks=learning),
        pytest.param(f"{SMALL} agent=rainbow replay=rank replay.update_every=3", marks=learning),
        "explore=deep env=FrozenLake-v1 train.every=10 num_envs=2",
    ],
)
def test_a_run_resumes_bit_for_bit(job, monkeypatch):
    whole, collect = train(job), Collector.step

    def fail(collector, step):
        if step == 252:
            collector.missed_step = True
            raise OSError("unplugged")
        collect(collector, step)

    with monkeypatch.context() as patch:
        patch.setattr(Collector, "step", fail)
        with pytest.raises(Exception, match="unplugged"):
            train(job, run_dir="run")
    per_dqn.train(resume="run", quiet=True)
    assert final_state("run") == final_state(whole.run_dir)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(f"{SMALL} {DOORS} explore=deep", run_dir=str(tmp_path_factory.mktemp("memory")))


def episode(policy, seed):
    """Each step's observation, last reward, values and action."""
    env, steps, reward, over = Doors(place="obs"), [], None, False
    obs, _ = env.reset(seed=seed)
    policy.reset()
    while not over:
        obs = {key: value.copy() for key, value in obs.items()}
        values = policy.q_values(obs, reward=reward)
        assert (policy.q_values(obs, reward=reward) == values).all()
        steps.append((obs, reward or 0.0, values, policy.act(obs, reward=reward)))
        obs, reward, _, over, _ = env.step(steps[-1][-1])
    return steps


def test_a_batch_of_episodes_is_played_as_each_is_alone(run):
    policy = per_dqn.load_policy(run, "last")
    early, late = episode(policy, 1), episode(policy, 2)[:3] + episode(policy, 3)[:3]
    policy.reset()
    for clock, pair in enumerate(zip(early, late, strict=True)):
        observations, rewards, values, actions = map(list, zip(*pair, strict=True))
        policy.reset([False, clock == 3])
        rewards[1] += 50 * (clock == 3)  # What ended the last episode is nothing to this one.
        assert policy.q_values(observations, reward=rewards) == pytest.approx(
            np.array(values), 1e-4
        )
        assert policy.act(observations, reward=rewards).tolist() == actions
    obs = early[0][0]
    assert (policy.q_values([obs, obs], reward=[1, 1])[0] != early[0][2]).all()


def test_a_policy_says_what_it_lacks(run):
    policy = per_dqn.load_policy(run, "last")
    obs = episode(policy, 1)[0][0]
    for call, message in [
        (lambda: policy.act(obs), "needs the last reward"),
        (lambda: policy.act(obs, reward=np.nan), "finite number"),
        (lambda: policy.act([obs, obs], reward=[1, 1]), "policy.reset"),
        (lambda: policy.reset([True, False]), "each of 1 episodes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_init_from_asks_for_the_memory_that_its_weights_need(run):
    with pytest.raises(SettingsError, match="need memory=true"):
        train(DOORS, init_from=run)
    assert train(f"{SMALL} {DOORS} steps=10", init_from=run).summary["steps"] == 10


def test_evaluation_plays_as_a_user_does(run):
    policy, seen = per_dqn.load_policy(run, "last"), []
    with built(settings_for(f"{TINY} {SMALL} {DOORS} explore=deep")) as run:
        learner = run.trainer.learner
        learner.policy.load_state_dict(policy.greedy.state_dict())
        load_weights(learner.scaling, policy.scaling.state_dict())
        advance = learner.torso.advance
        learner.torso.advance = lambda *given: seen.append(advance(*given)) or seen[-1]
        run.evaluator.play(lambda _: None, [1, 2])
    steps = episode(policy, 1) + episode(policy, 2)
    for advanced, (obs, _, values, _) in zip(seen, steps, strict=True):
        raw = torch.tensor(policy.task.observations.encode(obs))[None]
        found = policy.scaling.in_users_units(advanced[:, 8:], raw)[0]
        assert found.numpy() == pytest.approx(values, rel=1e-4)


@pytest.mark.extras
def test_onnx_takes_the_state_and_gives_the_next(run):
    names = export(run.run_dir, "policy.onnx", "last")
    assert names == ["action_mask", "observation", "state", "reward"]
    session, policy = onnxruntime.InferenceSession("policy.onnx"), per_dqn.load_policy(run, "last")
    state = np.zeros((1, session.get_inputs()[2].shape[1]), np.float32)
    for obs, reward, _, action in episode(policy, 4):
        given = {key: part[None] for key, part in obs.items()} | {"reward": np.float32([reward])}
        chosen, state = session.run(["action", "next_state"], given | {"state": state})
        assert chosen == action
    assert state == pytest.approx(policy._memory.states, abs=1e-5)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("memory=true env=Pendulum-v1", "memory is for DQN"),
        ("explore=deep env=Pendulum-v1", "explore=deep is for DQN"),
        (f"{MEMORY} train.compile=true", "neither train.compile"),
        (f"{MEMORY} hindsight=4", "can't use hindsight"),
        (f"{MEMORY} agent.batch_size=20", "multiple of recurrent.length"),
        ("agent.seek_steps=5", "is for explore=deep"),
    ],
)
def test_what_does_not_combine_is_refused_by_name(job, message):
    with pytest.raises(SettingsError, match=message):
        train(job)
    assert not Path("runs").exists()


@learning
@pytest.mark.parametrize(
    "job",
    [
        f"{MEMORY} explore=deep env=MinAtar/Breakout-v0 backend=fused",
        f"{MEMORY} explore=deep env=toys:Spaces-v0 +env_kwargs.obs=mixed replay=relo",
        f"{MEMORY} replay=reaper network._target_=toys.Normalised",
        f"{MEMORY} replay=lap preprocess.frame_stack=2 normalize.values=false",
        "explore=deep env=per_dqn.envs.examples:BitFlipping-v0 hindsight=2 normalize.values=false",
        "explore=deep agent=rainbow",
    ],
)
def test_the_keys_combine_with_the_rest(job):
    run = train(job)
    assert run.summary["updates"] == 50
    assert np.isfinite(per_dqn.evaluate(run.run_dir, episodes=1).policy.mean)


@learning
@pytest.mark.parametrize(
    ("task", "job", "env_kwargs", "enough"),
    [
        ("Cue", "memory=true steps=50000", {"length": 40, "cues": 5}, 0.9),
        ("HiddenArm", "memory=true steps=30000", {"length": 60, "arms": 4}, 0.8),
        ("Lock", "explore=deep steps=30000", {"length": 50, "actions": 2, "unit": 1e3}, 990),
        ("Lock", "explore=deep steps=30000", {"length": 25, "television": True, "noise": 5}, 0.99),
        ("Lock", "explore=deep steps=30000", {"length": 30, "patience": 100}, 0.99),
        ("Lock", "memory=true explore=deep steps=10000", {"length": 10, "actions": 4}, 0.99),
    ],
)
def test_each_kind_of_task_is_learned(monkeypatch, task, job, env_kwargs, enough):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    job = f"env=task_suite.hard:{task}-v0 seed=100 eval.every=0 eval.episodes=50 {job}"
    assert per_dqn.train(job.split(), env_kwargs=env_kwargs, quiet=True).final_return >= enough
