"""The pages on extending and on the compiler do what they say."""

import re

import numpy as np
import torch
from helpers import ROOT, train


def names_in(page):
    names = {"__name__": "mine"}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        exec(block, names)
    return names


def test_an_agent_a_buffer_and_a_trainer_learn_by_hand():
    torch.manual_seed(0)
    returns = names_in("docs/extending.md")["by_hand"]()
    assert np.mean(returns[-5:]) > 3 * np.mean(returns[:20])


def test_the_pure_examples_are_compiled_together():
    mine = names_in("docs/extending.md")
    parts = {"target_rule": mine["Myopic"], "head": mine["Optimistic"]}
    run = train(
        "steps=60 backend=auto",
        network=mine["TanhNet"],
        agent={"_target_": mine["Conservative"], **parts},
    )
    assert run.summary["backend"] == "fused"


def test_the_program_is_printed(capsys):
    names_in("docs/compiler.md")
    assert re.search(
        r"# learn\n(.*\n)*tile \d+x64 \| 4 .*\n(.*\n)*# choose", capsys.readouterr().out
    )
