from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import TINY, events, final_state, train

import per_dqn
from per_dqn.errors import SettingsError
from per_dqn.run.folder import RunFolder

DOORS = "env=tasks:Doors-v0 action_mask=true eval.every=100"


class Listener(per_dqn.Callback):
    def __init__(self, stop_in=None, at=0):
        self.heard, self._stop_in, self._at = {}, stop_in, at

    def on_log(self, step, scalars):
        return self._hear("log", step, scalars["replay/beta"])

    def on_episode(self, step, score, length, info):
        return self._hear(
            "episode", step, (score, length, info["is_success"], info["cost"]["last"])
        )

    def on_evaluation(self, step, score):
        return self._hear("evaluation", step, score)

    def _hear(self, hook, step, what):
        self.heard.setdefault(hook, {})[step] = what
        return np.bool_(hook == self._stop_in and step >= self._at)


def test_callbacks_and_curves_tell_the_same_story_and_change_nothing(capsys):
    listener = Listener()
    run = train(f"{DOORS} eval.episodes=8 log.info=[cost.last,word]", callbacks=[listener])
    curves = {tag: dict(points) for tag, points in events(run.run_dir).items()}
    episodes = listener.heard["episode"]
    assert listener.heard["log"] == pytest.approx(curves["replay/beta"])
    assert listener.heard["evaluation"] == pytest.approx(curves["eval/return"])
    assert {step: each[0] for step, each in episodes.items()} == curves["train/episode_return"]
    assert {step: each[3] for step, each in episodes.items()} == curves["info/cost.last"]
    assert list(episodes) == list(range(6, 301, 6))
    rate = np.mean([each[2] for each in episodes.values()])
    assert 0 < curves["train/success_rate"][300] == pytest.approx(rate)
    assert 0 < run.summary["success_rate"] == curves["eval/success_rate"][300] < 1
    assert capsys.readouterr().err.count("no finite number under 'word'") == 1
    plain = train(DOORS)
    assert final_state(plain.run_dir) == final_state(run.run_dir)
    assert "train/success_rate" not in events(train("steps=60").run_dir)


@pytest.mark.parametrize(("hook", "last"), [("log", 200), ("episode", 114), ("evaluation", 200)])
def test_true_ends_the_run_as_a_finished_one(hook, last):
    run = train(DOORS, callbacks=[Listener(hook, at=110)])
    assert (run.summary["steps"], run.summary["stopped_by"]) == (last, "Listener")
    curves = events(run.run_dir)
    assert [step for step, _ in curves["eval/return"]] == [100, last]
    assert [step for step, _ in curves["replay/beta"]] == [100, last]
    assert per_dqn.train(resume=run).summary == run.summary
    RunFolder(run.run_dir).summary_file.unlink()
    assert per_dqn.train(resume=run).summary == run.summary
    per_dqn.train(resume=run, steps=300)
    assert final_state(run.run_dir) == final_state(train(DOORS).run_dir)


def test_success_is_also_read_under_its_shorter_name():
    class Renamed(gym.Wrapper):
        def step(self, action):
            *rest, info = super().step(action)
            return *rest, {key.removeprefix("is_"): value for key, value in info.items()}

    job = f"{DOORS} eval.episodes=8 steps=60"
    assert 0 < train(job, wrappers=[Renamed]).summary["success_rate"] < 1


def test_stop_at(cli):
    job = *TINY.split(), "env=toys:OneState-v0", "eval.every=70"
    code, out, _ = cli(*job, "eval.stop_at=5", "run_dir=run")
    assert (code, RunFolder("run").read_summary()["steps"]) == (0, 70)
    assert "Ended early by eval.stop_at" in out
    assert cli("resume=run", "eval.stop_at=5.5")[0] == 0
    assert RunFolder("run").read_summary()["steps"] == 300


def test_what_is_no_callback_is_refused():
    with pytest.raises(SettingsError, match="Callback"):
        train(callbacks=[3])
    assert not list(Path().iterdir())
