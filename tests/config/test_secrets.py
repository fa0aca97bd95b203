"""A secret reaches the user's code, and nothing else."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import ROOT, TINY
from hypothesis import given
from hypothesis import strategies as st

from per_dqn.run.folder import RunFolder
from per_dqn.secrets import HIDDEN, hidden

JOB = [*TINY.split(), "steps=60", "backend=torch", "env=Keyed-v0"]
SECRET = "hunter2-9f8e7d"


@pytest.fixture
def received():
    """The arguments of each environment that is made."""
    calls = []
    gym.register("Keyed-v0", lambda **kwargs: calls.append(kwargs) or gym.make("CartPole-v1"))
    yield calls
    del gym.registry["Keyed-v0"]


def leaks(*printed):
    paths = [path for path in Path().rglob("*") if path.name != "mine.yaml"]
    texts = [*printed, *map(str, paths)]
    texts += [path.read_bytes().decode("latin-1") for path in paths if path.is_file()]
    return [text[:200] for text in texts if SECRET in text]


@pytest.mark.parametrize(
    "values",
    [
        {"api_key": SECRET},
        {"apiKey": SECRET},
        {"openai_key": SECRET},
        {"db": {"Password": SECRET}},
        {"credentials": {"who": SECRET}},
        {"headers": [{"Authorization": f"Bearer {SECRET}"}]},
        {"auth": {"$type": "tuple", "value": ["me", SECRET]}},
        {"url": f"postgres://me:{SECRET}@host/db"},
        {"url": f"https://host/v1?page=2&access_token={SECRET}"},
        {"dsn": f"host=db password={SECRET}"},
        {"auth_header": f"Bearer {SECRET}"},
        {"header": f"Bearer {SECRET}"},
        *({name: SECRET} for name in ("api_tokens", "token_value", "secret_id", "db_pw", "jwt")),
        {"headers": [f"Authorization: Bearer {SECRET}", f"X-Api-Key: {SECRET}"]},
        {"headers": [["X-Api-Key", SECRET]]},
        {"arguments": ["sim", "--api-key", SECRET]},
        {"command": f"sim --password {SECRET} --fast"},
        {"options": f'{{"api_key": "{SECRET}"}}'},
        {"dsn": f"host=db password='{SECRET}'"},
        {"token": SECRET, "path": f"/v1/{SECRET}/prices"},
    ],
)
def test_what_is_hidden(values):
    assert SECRET not in repr(hidden(values))
    assert hidden(hidden(values)) == hidden(values)


def test_what_is_no_secret():
    plain = {"max_tokens": 4096, "goal_key": "desired_goal", "has_key": True, "token": "X"}
    plain |= {"password_file": "/run/db.txt", "monkey": "Bobo", "url": "http://host:80/a@b?q=1"}
    plain |= {"api_key": "${oc.env:KEY}", "db": "postgres://me:${oc.env:PASSWORD}@host"}
    plain |= {"tokens": ["red", "blue"], "token_file": "/run/t0k3n-1.txt", "say": "a secret door"}
    assert hidden(plain) == plain


@given(st.text("ab1:/@%#!", min_size=1, max_size=12).filter(lambda text: text[0] != "1"))
def test_any_password_leaves_a_url(password):
    assert hidden(f"mqtt://me:{password}@host:1883/x") == f"mqtt://{HIDDEN}@host:1883/x"


def test_a_secret_is_written_nowhere_and_is_given_again_to_resume(cli, received):
    typed = f"env_kwargs.api_key={SECRET}", f"env_kwargs.url='http://me:{SECRET}@host'"
    code, *printed = cli(*JOB, *typed, "hydra.output_subdir=.hydra")
    assert (code, received[-1]["api_key"], leaks(*printed)) == (0, SECRET, [])
    resume = f"resume={next(Path('runs').iterdir())}", "steps=70"
    code, _, err = cli(*resume)
    assert (code, "env_kwargs.api_key holds a secret" in err) == (2, True)
    code, *printed = cli(*resume, typed[0], typed[1].replace("host", "other"))
    assert (code, leaks(*printed)) == (2, [])
    assert cli(*resume, "env_kwargs.api_key=rotated", typed[1])[0] == 0
    assert received[-1] == {"api_key": "rotated", "url": f"http://me:{SECRET}@host"}


def test_a_reference_is_stored_as_one(cli, received, monkeypatch):
    monkeypatch.setenv("LOGIN", SECRET)
    job = *JOB, "env_kwargs.login=${oc.env:LOGIN}/${seed}", "run_dir=run"
    code, *printed = cli(*job)
    assert (code, received[-1], leaks(*printed)) == (0, {"login": f"{SECRET}/0"}, [])
    assert RunFolder("run").read_settings().env_kwargs == {"login": "${oc.env:LOGIN}/0"}
    assert not leaks(*cli(*job, "--cfg=all", "--resolve")[1:])
    code, *printed = cli("-m", *job[:-1], "hydra.sweep.subdir=x${hydra.job.override_dirname}")
    assert (code, leaks(*printed)) == (0, []), printed
    monkeypatch.setenv("LOGIN", "rotated")
    assert (cli("resume=run", "steps=70")[0], received[-1]) == (0, {"login": "rotated/0"})
    monkeypatch.delenv("LOGIN")
    assert "LOGIN" in cli("resume=run", "steps=80")[2]


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--cfg=job", 0),
        ("--cfg=all", 0),
        ("alpha=2", 2),
        (f"-m env_kwargs.token={SECRET}1,{SECRET}2 hydra.output_subdir=.hydra", 0),
        (f"-m env_kwargs.token={SECRET} hydra.sweep.subdir=x${{hydra.job.override_dirname}}", 0),
        ("-m hydra/launcher=submitit_local", 2),
        (f"env_kwargs.token={SECRET}(", 2),
        (f"wrappers={{token:{SECRET}}}", 2),
    ],
)
def test_no_command_shows_a_config_files_secret(cli, received, flags, status):
    Path("mine.yaml").write_text(f"defaults: [train, _self_]\nenv_kwargs: {{password: {SECRET}}}")
    code, *printed = cli("-cd", ".", "-cn", "mine", *JOB, *flags.split())
    assert (code or 0, leaks(*printed)) == (status, []), printed


@pytest.mark.processes
def test_a_traceback_leaves_it_out():
    Path("door.py").write_text(
        "import gymnasium\n"
        "def make(token): raise OSError(f'{token} is refused')\n"
        "gymnasium.register('Door-v0', make)"
    )
    job = [sys.executable, ROOT / "train.py", "env=door:Door-v0", f"env_kwargs.token={SECRET}"]
    assert (
        f"OSError: {HIDDEN} is refused"
        in subprocess.run(job, capture_output=True, text=True).stderr
    )
