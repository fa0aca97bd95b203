"""The code of docs/your-own-task.md runs, and does what the page says."""

import re

from helpers import ROOT, events


def test_the_guide_goes_from_a_class_to_a_policy_that_beats_the_rule():
    page = (ROOT / "docs/your-own-task.md").read_text(encoding="utf-8")
    names = {"__name__": "__main__"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert {"eval/return", "eval/train_env_return", "info/missed"} <= events(names["run"]).keys()
    assert names["order"] == names["values"].argmax() > 4
    assert names["orders"].tolist() == [names["order"], 0]
    assert names["low"] > 0
    assert names["result"].differences["random"].mean > 1000
