"""What is hidden stays out of every file, and still tells one run from another."""

import os
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import TINY, train

import per_dqn
from per_dqn.analysis import report
from per_dqn.analysis.grouping import find_arms
from per_dqn.config import Settings
from per_dqn.config.overrides import public
from per_dqn.errors import SettingsError
from per_dqn.run.folder import RunFolder

JOB = "steps=60 env=Feed-v0"
KEYS = "Zq7Xk2Vb9Rw4Lm8Tn3Hc6Yd1", "Pf5Gj8Ns2Wx7Bv4Kz9Mq3Rt6"
CARRIERS = {
    "url": f"https://host/v3/{KEYS[0]}",
    "weather": f"https://host/data?q=Oslo&appid={KEYS[0]}",
    "hook": f"https://hooks.example.com/services/T0001/B0002/{KEYS[0]}",
    "github_pat": f"ghp_{KEYS[0]}",
    "vendor": f"sk-proj-{KEYS[0]}",
    "source": f"me/{KEYS[0]}@db",
}


@pytest.fixture(autouse=True)
def _feed(monkeypatch):
    monkeypatch.setattr(report, "FIGURES", [])
    monkeypatch.setattr("per_dqn.secrets.hiding._seen", set())
    gym.register("Feed-v0", lambda **_: gym.make("CartPole-v1"))
    yield
    del gym.registry["Feed-v0"]


def all_written():
    files = [path.read_bytes().decode("latin-1") for path in Path().rglob("*") if path.is_file()]
    return " ".join([*files, *map(str, Path().rglob("*"))])


def with_another_key(monkeypatch, tmp_path):
    monkeypatch.setattr("platformdirs.user_data_path", lambda *_, **__: tmp_path / "elsewhere")


class Tracker(per_dqn.Callback):
    def on_start(self, run_dir, settings):
        Path("tracked.txt").write_text(repr(settings))


@pytest.mark.parametrize("name", CARRIERS)
def test_a_key_is_known_by_its_value(name):
    line = f"env_kwargs.{name}='{CARRIERS[name]}'"
    assert public([line, "seed=1"]) == ["seed=1"]
    assert KEYS[0] not in repr(Settings(env_kwargs={name: CARRIERS[name]}).as_dict())


def test_such_keys_are_in_no_file_name_or_tracker():
    train(f"{JOB} env_kwargs.openai=sk-{KEYS[1]}", env_kwargs=CARRIERS, callbacks=[Tracker()])
    assert "https://host/v3/<hidden-" in Path("tracked.txt").read_text()
    assert [key for key in KEYS if key[:8] in all_written()] == []


def test_an_override_with_a_copy_of_a_secret_is_not_public():
    assert public(["env_kwargs.path=/v1/swordfish", "env_kwargs.password=swordfish"]) == []


def test_a_variable_that_only_the_environment_reads_is_in_no_report(monkeypatch):
    class Failing(gym.Wrapper):
        def step(self, action):
            raise OSError(f"no answer from /v3/{os.environ['FEED_API_KEY']}/prices")

    monkeypatch.setenv("FEED_API_KEY", "plainwords")
    per_dqn.compare(
        *f"{TINY} {JOB} hydra/launcher=basic".split(), wrappers=[Failing], seeds=1, output="out"
    )
    for file in next(Path("out").rglob("failure.txt")), "out/report.html", "out/results.csv":
        assert "no answer from /v3/" in Path(file).read_text("utf-8")
    assert "plainwords" not in all_written()


def test_two_data_sets_are_two_arms_and_need_not_be_named_again():
    for year in 2023, 2024:
        kwargs = {"data_key": f"prices_{year}", "token": "WETH", "start_token": 50256}
        train(JOB, env_kwargs=kwargs, run_dir=f"runs/{year}")
    labels = [arm.label for arm in find_arms([Path("runs")]).arms]
    assert labels == ["env_kwargs.data_key=prices_2023", "env_kwargs.data_key=prices_2024"]
    per_dqn.evaluate("runs/2023", episodes=1)


def test_hidden_values_group_runs_and_doubt_is_stated(monkeypatch, tmp_path):
    def write(seed, key):
        (folder := Path(f"runs/{seed}")).mkdir(parents=True)
        RunFolder(folder).write_settings(Settings(seed=seed, env_kwargs={"data_key": key}))
        found = find_arms([Path("runs")])
        return [len(arm.runs) for arm in found.arms], len(found.notes)

    write(0, KEYS[0])
    assert write(1, KEYS[0]) == ([2], 0)
    assert write(2, KEYS[1]) == ([2, 1], 0)
    with_another_key(monkeypatch, tmp_path)
    assert write(3, KEYS[1]) == ([2, 1, 1], 1)


def test_a_resume_on_other_data_is_refused_and_a_key_can_be_renewed(monkeypatch):
    train(JOB, env_kwargs={"url": f"https://host/{KEYS[0]}"}, run_dir="run")
    with pytest.raises(SettingsError, match=r"can't apply to a resumed run.*oc\.env:NAME"):
        per_dqn.train(resume="run", steps=70, env_kwargs={"url": f"https://host/{KEYS[1]}"})
    monkeypatch.setenv("FEED", KEYS[1])
    per_dqn.train("env_kwargs.url='https://host/${oc.env:FEED}'", resume="run", steps=70)
    assert per_dqn.train(resume="run", steps=80).summary["steps"] == 80


def test_another_machine_goes_on_with_the_run(monkeypatch, tmp_path, capfd):
    kwargs = {"url": f"https://host/{KEYS[0]}"}
    given = {"env_kwargs": kwargs, "eval": {"env_kwargs": kwargs}}
    train(f"{JOB} eval.every=30", run_dir="run", **given)
    with_another_key(monkeypatch, tmp_path)
    per_dqn.evaluate("run", episodes=1, env_kwargs=kwargs, trust=True)
    assert per_dqn.train(resume="run", steps=90, trust=True, **given).summary["steps"] == 90
    assert "env_kwargs" not in "".join(capfd.readouterr())  # Its scores still count.


def test_a_run_that_was_stored_under_other_rules_goes_on_with_its_signature(monkeypatch):
    kwargs = {"data_key": "prices_2023", "url": f"https://host/{KEYS[0]}"}

    def as_before(values):
        return values | {"env_kwargs": values["env_kwargs"] | {"data_key": "<hidden>"}}

    with monkeypatch.context() as before:
        before.setattr("per_dqn.config.settings.hidden", as_before)
        train(JOB, env_kwargs=kwargs, run_dir="run")
    per_dqn.train(resume="run", steps=70, env_kwargs={"data_key": "prices_2023"})
    assert KEYS[0] not in Path("run/config.yaml").read_text()
    per_dqn.evaluate("run", episodes=1, env_kwargs=kwargs)
