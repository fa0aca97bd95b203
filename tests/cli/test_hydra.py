"""What people who know Hydra expect of an application."""

import os
import re
from pathlib import Path

import hydra
import pytest
import toys
import yaml
from helpers import ROOT, TINY, composer, train
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from per_dqn.run.folder import RunFolder

JOB = [*TINY.split(), "steps=60"]
NOTING = "+hydra.callbacks.mine._target_=toys.Noting"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("--info defaults env=Taxi", "family/tabular"),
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
    assert cli("-sc", "query=bash")[1].split() == ["replay=rank", "replay=reaper", "replay=relo"]


def test_a_config_path_with_hydras_resolvers(cli):
    Path("conf").mkdir()
    Path("conf/mine.yaml").write_text(
        "defaults: [train, _self_]\nrun_dir: ${hydra:runtime.cwd}/${hydra:job.name}-${seed}\n"
        "alpha: ${if:${agent.double},0.1,0.2}"
    )
    code, _, err = cli("--config-path", "conf", "--config-name", "mine", *JOB, "seed=4")
    assert code == 0, err
    assert RunFolder("per-dqn-4").read_settings().alpha == 0.1


def test_hydras_run_folder_with_chdir(cli):
    here = os.getcwd()
    job = "hydra.run.dir=out hydra.job.chdir=true hydra.output_subdir=.hydra"
    assert cli(*JOB, *job.split())[0] == 0
    assert RunFolder("out").read_summary()["steps"] == 60
    assert Path("out/.hydra/overrides.yaml").is_file()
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
    for name in "if", "now":
        request.addfinalizer(lambda name=name: OmegaConf.clear_resolver(name))
    with hydra.initialize(config_path=None, version_base="1.3"):
        for name in "if", "now":
            OmegaConf.register_new_resolver(name, lambda *_: "mine", replace=True)
        own = GlobalHydra.instance().hydra
        assert train("steps=1 agent=rainbow").summary["agent"] == "rainbow"
        assert GlobalHydra.instance().hydra is own
        assert list(OmegaConf.create(["${if:1,2,3}", "${now:%Y}"])) == ["mine", "mine"]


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


def test_a_users_preset_replaces_ours_with_its_cases():
    Path("env").mkdir()
    Path("env/CartPole-v1.yaml").write_text("# @package _global_\nsteps: 123")
    assert composer("train", ".", under_apex=True).settings([]).steps == 123
    Path("env/when").mkdir()
    Path("env/when/CartPole-v1-apex.yaml").write_text("# @package _global_\nsteps: 456")
    assert composer("train", ".", under_apex=True).settings([]).steps == 456
    assert composer("train", ".").settings([]).steps == 123
