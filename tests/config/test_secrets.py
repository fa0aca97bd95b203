"""A secret reaches the user's code, and nothing else."""

import base64
import hmac
import random
import re
import string
import subprocess
import sys
import time
import uuid
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import ROOT, TINY
from hypothesis import given, settings
from hypothesis import strategies as st

from per_dqn.run.folder import RunFolder
from per_dqn.secrets import hidden, marks, may_be_equal, scrub

JOB = [*TINY.split(), "steps=60", "backend=torch", "env=Keyed-v0"]
SECRET = "hunter2-9f8e7d"
HASH = "5d41402abc4b2a76b9719d911017c592"


@pytest.fixture(autouse=True)
def _with_no_secret_seen_yet(monkeypatch):
    monkeypatch.setattr("per_dqn.secrets.hiding._seen", set())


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
        {"url": f"https://host/v3/{SECRET}"},
        {"url": f"api.host.com/data?appid={SECRET}"},
        {"source": f"me/{SECRET}@db"},
        {"source": f"me:{SECRET}@tcp(db)/prices"},
        {"github_pat": SECRET},
        {"pem": f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----\n"},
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
    plain |= {"data_key": "prices_2023", "token": "WETH", "start_token": 50256}
    plain |= {"eos_token": "<|endoftext|>", "s3_key": "ticks/2023Q1/ETHUSDT_1h.parquet"}
    plain |= {"data": f"/cache/{HASH}/a.csv", "bucket": f"s3://b/{HASH}", "revision": HASH}
    plain |= {"_target_": "mine.Conv3x3Res2Net4x8", "model": "org/model@main"}
    plain |= {"page": "https://host/daily_prices_2023.csv?symbol=BTCUSDT&from=20230101"}
    plain |= {"map": "SFFFFHFHFFFHHFFG", "cells": "01" * 20, "tag": "lr0.001_bs64_g0.99_n3_h256_s1"}
    plain |= {"fen": "r1bqkbnr/pppp1ppp/2n5/4p3/4P3/5N2/PPPP1PPP/RNBQKB1R w KQkq - 2 3"}
    plain |= {"games": list(gym.registry)}
    assert hidden(plain) == plain


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: rng.randbytes(16).hex(),
        lambda rng: str(uuid.UUID(bytes=rng.randbytes(16))),
        lambda rng: base64.b64encode(rng.randbytes(30)).decode(),
        lambda rng: base64.urlsafe_b64encode(rng.randbytes(30)).decode(),
        lambda rng: "".join(rng.choices(string.ascii_letters + string.digits, k=24)),
    ],
)
def test_random_keys_are_found_under_any_name(make):
    rng = random.Random(0)
    assert sum(key in hidden(key, "vendor") for key in (make(rng) for _ in range(200))) <= 6


_PIECES = [*"=:/@?&' -", "https://", "token=", "password", "me", "${oc.env:A}", SECRET, HASH]
_TEXTS = st.lists(st.sampled_from(_PIECES) | st.text(max_size=3), max_size=12).map("".join)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(["url", "token", "dsn", "password"]), _TEXTS))
def test_a_stored_form_never_changes_again(values):
    assert hidden(stored := hidden(values)) == stored


def test_long_text_is_cleaned_in_little_time():
    began = time.process_time()
    for piece in "a", "1", "a:", "a=", "://a:", "http://a/":
        scrub(piece * (60_000 // len(piece)))
    assert time.process_time() - began < 3


def test_the_digest_is_keyed(monkeypatch, tmp_path):
    monkeypatch.setattr("platformdirs.user_data_path", lambda *_, **__: tmp_path)
    (tmp_path / "signing.key").write_bytes(b"k" * 32)
    digest = hmac.new(b"k" * 32, b"secret hunter2", "sha256").hexdigest()[:10]
    assert re.fullmatch(f"<hidden-[0-9a-f]{{6}}-{digest}>", hidden("hunter2", "password"))
    monkeypatch.setattr("platformdirs.user_data_path", lambda *_, **__: Path("~"))
    assert hidden("hunter2", "password") == "<hidden>"
    assert not Path("~").exists()


MINE, MY_OTHER = "<hidden-aaaaaa-0000000001>", "<hidden-aaaaaa-0000000002>"
THEIRS = "<hidden-bbbbbb-0000000003>"


@pytest.mark.parametrize(
    ("key", "one", "other", "may_be"),
    [
        ("data_key", MINE, MY_OTHER, False),
        ("data_key", MINE, "prices_2023", False),
        ("data_key", MINE, THEIRS, True),
        ("data_key", MINE, "${oc.env:A}", True),
        ("data_key", "${oc.env:A}", "${oc.env:B}", False),
        ("start_token", "<hidden>", 50256, True),
        ("env_kwargs.api_key", MINE, MY_OTHER, True),
        ("url", f"http://a/{MINE}?q=[1]", f"http://a/{THEIRS}?q=[1]", True),
        ("url", f"http://a/{MINE}", f"http://b/{THEIRS}", False),
        ("url", f"http://a/{MINE}", "http://a/${oc.env:A}", True),
        ("url", f"http://a/{MINE}", "http://b/${oc.env:A}", False),
        ("wrappers", [{"password": MINE, "n": 1}], [{"password": MY_OTHER, "n": 1}], True),
        ("wrappers", [{"password": MINE, "n": 1}], [{"password": MINE, "n": 2}], False),
        ("wrappers", [{"password": MINE}], [], False),
    ],
)
def test_only_a_known_change_is_one(key, one, other, may_be):
    assert may_be_equal(one, other, key) == may_be_equal(other, one, key) == may_be


def test_messages_lose_the_secrets_of_variables(monkeypatch):
    monkeypatch.setenv("FEED_API_KEY", "open sesame/1")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:swordfish@host/db")
    monkeypatch.setenv("PWD", str(Path.cwd()))
    monkeypatch.setenv("GIT_COMMIT", HASH[::-1])
    assert scrub("no /v3/open%20sesame%2F1 for swordfish") == "no /v3/<hidden> for <hidden>"
    assert scrub(f"bad key '{HASH}'") == "bad key '<hidden>'"
    assert scrub(folder := f"{Path.cwd()}/runs/{HASH[::-1]}") == folder


@given(st.text("ab1:/@%#!", min_size=1, max_size=12).filter(lambda text: text[0] != "1"))
def test_any_password_leaves_a_url(password):
    mark = marks.mark(f"me:{password}")
    assert hidden(f"mqtt://me:{password}@host:1883/x") == f"mqtt://{mark}@host:1883/x"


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
        (f"-m env_kwargs.at={HASH},{HASH[::-1]} hydra.sweep.subdir=x${{env_kwargs.at}}", 0),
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
        "OSError: <hidden> is refused" in subprocess.run(job, capture_output=True, text=True).stderr
    )
