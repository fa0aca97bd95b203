"""The docs' examples run, and do what their pages say."""

import re
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from helpers import ROOT, events, learner_for, random_batch, stored_column, train

import per_dqn
from per_dqn.agents.transfer import upload


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def mine(monkeypatch):
    blocks = [*python_blocks("docs/extending.md"), python_blocks("docs/replay.md")[1]]
    Path("mine.py").write_text("\n".join(blocks))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    yield
    sys.modules.pop("mine", None)


def test_the_plain_pytorch_loop_learns():
    names = {}
    exec(python_blocks("docs/replay.md")[0], names)
    assert np.mean(names["returns"][-10:]) > 2 * np.mean(names["returns"][:10])


def test_every_extension_plugs_in_at_once(mine):
    run = train(
        "backend=auto replay._target_=mine.Recent +replay.window=20 network._target_=mine.TanhNet "
        "+network.width=8 agent._target_=mine.WarmedUp agent.target_rule=mine.Myopic "
        "agent.head=mine.Optimistic replay.fields=[mine.Clock]"
    )
    assert (run.summary["updates"], run.summary["backend"]) == (50, "torch")


def test_laber_is_compiled_and_logs_its_curve(mine):
    run = train("backend=fused agent._target_=mine.LaBER replay=uniform agent.batch_size=32")
    assert run.summary["backend"] == "fused"
    assert len(events(run.run_dir)["laber/largest_weight"]) == 3


def test_the_encoder_reads_the_space_that_it_names(mine):
    space = spaces.Dict(window=spaces.Box(0, 1, (6, 3)), stock=spaces.Discrete(5))

    def env():
        return TransformObservation(gym.make("CartPole-v1"), lambda _: space.sample(), space)

    run = train("steps=60 network.encoder={_target_:mine.Prices,channels:2}", env=env)
    assert per_dqn.load_policy(run).greedy.network[0][1].conv.out_channels == 2


def test_the_subclass_makes_the_update(mine):
    moved = []
    for job in "backend=torch", "agent._target_=mine.WarmedUp":
        learner = learner_for(job)
        before = [weights.clone() for weights in learner.policy.parameters()]
        learner.update(random_batch(job, np.random.default_rng(0)), 1.0)
        pairs = zip(before, learner.policy.parameters(), strict=True)
        moved.append(max((new - old).abs().max().item() for old, new in pairs))
    assert moved == pytest.approx([1, 0.001], rel=0.01)  # Adam's first step is the rate itself.


@pytest.mark.parametrize("head", ["agent.categorical=true", "agent.head=mine.Optimistic"])
def test_the_rule_combines_with_any_head(mine, head):
    job = f"backend=torch agent.double=false {head}"
    batch = upload(random_batch(job, np.random.default_rng(0)), torch.device("cpu"))
    found = learner_for(f"{job} agent.target_rule=mine.Myopic").assess(batch)
    assert found[1] == learner_for(job).assess(batch._replace(discount=batch.discount / 2))[1]
    assert found[1] != learner_for(job).assess(batch)[1]


def test_the_field_and_the_stage_reach_the_buffer_of_a_fused_run(mine):
    run = train(
        "backend=auto env=tasks:Licensed-v0 steps=70 agent.n_step=1 replay.fields=[mine.Clock] "
        "replay.stages=[{_target_:mine.Penalty,amount:5}]"
    )
    assert stored_column(run, "clock").tolist() == [1, 2, 3, 4, 5, 6, 7] * 10
    assert stored_column(run, "reward").tolist() == [1, 1, 1, 1, 1, 1, -4] * 10
    assert run.summary["backend"] == "fused"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
