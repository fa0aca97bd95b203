"""What people who know Hydra expect of an application."""

import os
import re
from pathlib import Path

import hydra
import pytest
import toys
import yaml
from helpers import ROOT, TINY, settings_for, train
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from per_dqn.config import application
from per_dqn.run.folder import RunFolder
from per_dqn.study.launch import Job

JOB = [*TINY.split(), "steps=60", "backend=torch"]
NOTING = "+hydra.callbacks.mine._target_=toys.Noting"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("--info defaults env=MinAtar/Breakout-v1", "family/minatar"),
        ("--info env=Pendulum-v1", "agent/sac"),
        ("--cfg hydra hydra/launcher=joblib", "JoblibLauncher"),
        ("--cfg all --resolve seed=7", "seed: 7"),
        ("--cfg job --package agent env=Pendulum-v1", "kind: sac"),
        ("--hydra-help", "--config-path"),
        ("-sc install=bash", "hydra_bash_completion"),
        ("--version", "Hydra 1.3"),
    ],
)
def test_hydras_own_flags(cli, arguments, shown):
    code, out, err = cli(*arguments.split())
    assert not code, err
    assert shown in out
    assert not list(Path().iterdir())


def test_the_shell_completes_our_groups(cli, monkeypatch):
    monkeypatch.setenv("COMP_LINE", "python train.py replay=r")
    assert cli("-sc", "query=bash")[1].split() == [
        "replay=rank",
        "replay=reaper",
        "replay=recency",
        "replay=relo",
    ]


def test_a_config_path_with_hydras_resolvers(cli):
    Path("conf").mkdir()
    Path("conf/mine.yaml").write_text(
        "defaults: [train, _self_]\nrun_dir: ${hydra:runtime.cwd}/${hydra:job.name}-${seed}\n"
        "alpha: ${agent.gamma}"
    )
    code, _, err = cli(
        "--config-path", "conf", "--config-name", "mine", *JOB, "seed=4", "presets=false"
    )
    assert code == 0, err
    assert RunFolder("per-dqn-4").read_settings().alpha == 0.995


def test_hydras_run_folder_with_chdir(cli):
    here = os.getcwd()
    job = "hydra.run.dir=out${now:%f} hydra.job.chdir=true hydra.output_subdir=.hydra"
    assert cli(*JOB, *job.split(), "log.info=[${hydra:runtime.output_dir}]")[0] == 0
    [out] = Path.cwd().iterdir()
    assert RunFolder(out).read_settings().log.info == [str(out)]
    assert (out / ".hydra/overrides.yaml").is_file()
    assert os.getcwd() == here


def test_callbacks_see_a_run_and_its_return(cli):
    toys.Noting.notes.clear()
    assert cli(*JOB, NOTING, "seed=3", "run_dir=run")[0] == 0
    score = RunFolder("run").read_summary()["final_return"]
    assert toys.Noting.notes == ["run", (3, "dqn", Path.cwd().name), score]


def test_callbacks_see_each_job_of_a_sweep_as_it_is(cli):
    toys.Noting.notes.clear()
    sweep = "-m env=CartPole-v1,Pendulum-v1 seed=${hydra:job.num} hydra.sweep.dir=sweep"
    code, _, err = cli(*JOB, NOTING, *sweep.split(), "hydra.sweep.subdir=job-${hydra.job.num}")
    assert code == 0, err
    assert toys.Noting.notes == ["sweep", (0, "dqn", "job-0"), None, (1, "sac", "job-1"), None]
    assert RunFolder("sweep/job-1").read_settings().seed == 1


def test_a_huge_sweep_is_refused_at_once(cli):
    code, _, err = cli("-m", "seed=range(1000000000)")
    assert (code, "more than 10,000 jobs" in err) == (2, True)


def test_a_caller_keeps_its_hydra_and_its_resolvers(request):
    request.addfinalizer(lambda: OmegaConf.clear_resolver("now"))
    with hydra.initialize(config_path=None, version_base="1.2"):
        OmegaConf.register_new_resolver("now", lambda *_: "mine", replace=True)
        own = GlobalHydra.instance().hydra
        assert train("steps=1 agent=rainbow backend=torch").summary["agent"] == "rainbow"
        assert (GlobalHydra.instance().hydra, str(hydra.version.getbase())) == (own, "1.2")
        assert OmegaConf.create(["${now:%Y}"])[0] == "mine"


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_an_environment_has_a_hydra_config_of_its_own_and_changes_the_folder(cli, flags):
    module = f"with_hydra{len(flags)}"
    for folder in "conf", "elsewhere":
        Path(folder).mkdir()
    Path("conf/train.yaml").write_text("limit: 3")  # It has the name of ours.
    Path(f"{module}.py").write_text(
        "import os, gymnasium, hydra\n"
        "def make():\n"
        "    os.chdir(os.path.join(os.path.dirname(__file__), 'elsewhere'))\n"
        "    with hydra.initialize(config_path='conf', version_base='1.3'):\n"
        "        limit = hydra.compose('train').limit\n"
        "    return gymnasium.make('CartPole-v1', max_episode_steps=limit)\n"
        f"gymnasium.register('{module}-v0', make)\n"
    )
    here = Path.cwd()
    code, _, err = cli(*flags, *JOB, f"env={module}:{module}-v0")
    assert code == 0, err
    [summary] = here.glob("runs/**/summary.json")
    assert RunFolder(summary.parent).read_summary()["final_return"] == 3


def test_nothing_private_of_hydra_is_imported():
    private = re.compile(r"hydra\._internal")
    assert [path for path in ROOT.glob("per_dqn/**/*.py") if private.search(path.read_text())] == []


@pytest.mark.parametrize("suffix", [".yml", ".YAML", ".Yml"])
def test_other_spellings_of_yaml(cli, suffix):
    Path("env").mkdir()
    Path(f"env/CliffWalking-v1{suffix}").write_text("# @package _global_\nsteps: 123")
    Path(f"mine{suffix}").write_text("defaults: [train, _self_]\nenv: CliffWalking-v1")
    for name in "mine", f"mine{suffix}":
        assert yaml.safe_load(cli("-cd", ".", "-cn", name, "--cfg", "job")[1])["steps"] == 123
    Path("env/CliffWalking-v1.yaml").touch()
    code, _, err = cli("-cd", ".", "-cn", "mine")
    assert (code, "keep one" in err) == (2, True)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("~agent.lr_end", {"agent.lr_end": None}),
        ("~agent.lr_end=0.0 ~agent.n_step", {"agent.lr_end": None, "agent.n_step": "auto"}),
        ("~steps ~network.hidden.0", {"steps": 100_000, "network.hidden": [128]}),
        ("eval.episodes=3 ~eval", {"eval.episodes": 10}),
        ("agent={lr:0.01}", {"agent.lr": 0.01, "agent.batch_size": 64}),
        (
            "agent=rainbow agent={lr:0.01} +agent={tau:0.5}",
            {"agent.name": "rainbow", "agent.lr": 0.01},
        ),
        ("++seed=3 +threads=2 network.hidden.1=7", {"seed": 3, "network.hidden": [128, 7]}),
        ("seed=int(3.9) alpha=float(1) memory=bool(0)", {"seed": 3, "alpha": 1, "memory": False}),
        ("seed=1 seed=2 agent.tau=${.lr}", {"seed": 2, "agent.tau": 0.0015}),
    ],
)
def test_hydras_grammar(overrides, expected):
    found = settings_for(overrides).by_key()
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("~agent.lr=5", "can't be deleted: it is 0.001"),
        ("~env_kwargs.a", "can't be deleted"),
        ("+seed=1", "has a value already"),
        ("network.hidden.2=1", "no item 2"),
        ("replay=glob(*)", "add -m"),
        ("-m replay=glob(x*)", "matches no config"),
    ],
)
def test_what_hydras_grammar_refuses(cli, override, message):
    code, _, err = cli(*override.split())
    assert (code, message in err) == (2, True), err


@pytest.mark.parametrize(
    ("sweep", "key", "values"),
    [
        ("replay=glob(r*,exclude=re*)", "replay.name", ["rank"]),
        (
            "replay=glob(r*)",
            "replay.name",
            [*sorted(p.stem for p in ROOT.glob("configs/replay/r*"))],
        ),
        ("agent=rainbow agent={lr:0.1},{lr:0.2}", "agent.name", ["rainbow"] * 2),
        ("seed=sort(choice(1,3,2),reverse=true)", "seed", [3, 2, 1]),
        ("alpha=tag(a,range(0,1,0.5))", "alpha", [0, 0.5]),
    ],
)
def test_hydras_sweeps(cli, monkeypatch, sweep, key, values):
    jobs = []
    monkeypatch.setattr("per_dqn.study.launch.run_jobs", lambda given, *_: jobs.extend(given))
    cli("-m", *sweep.split())
    assert [job.settings.by_key()[key] for job in jobs] == values


def test_a_folder_that_is_named_after_a_setting(cli):
    assert cli(*JOB, "seed=3", "run_dir=out/s${seed}")[0] == 0
    assert cli("-m", *JOB, "seed=4,5", "run_dir='out/s${seed}'")[0] == 0
    assert cli("resume=out/s${seed}", "seed=3", "steps=62")[0] == 0
    runs = [RunFolder(path.parent) for path in sorted(Path().rglob("summary.json"))]
    found = [(run.path.as_posix(), run.read_settings().seed) for run in runs]
    assert found == [("out/s3", 3), ("out/s4", 4), ("out/s5", 5)]
    assert runs[0].read_summary()["steps"] == 62


def test_a_sweeps_jobs_share_their_passes_through_hydra(monkeypatch):
    passes, compose = [], hydra.compose
    monkeypatch.setattr(hydra, "compose", lambda *a, **k: passes.append(a) or compose(*a, **k))
    location = application.Location.of("train", ".")
    for seed in range(3):
        Job.compose(["env=Acrobot-v1", f"seed={seed}"], {}, location)
    assert len(passes) == 1
