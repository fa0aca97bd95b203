"""We replace or delete only what we wrote for this run."""

import shutil
import tracemalloc
from pathlib import Path

import pytest
from helpers import curves_of, final_state, posix_only, train

import per_dqn
from per_dqn.errors import RunError, SettingsError
from per_dqn.run import table
from per_dqn.run.folder import RunFolder
from per_dqn.run.outputs import output_file

JOB = "eval.every=100 checkpoint.every=100"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@posix_only
def test_a_run_follows_its_folder_and_leaves_the_old_name_to_another():
    others = {}

    class Mover(per_dqn.Callback):
        def on_log(self, step, scalars):
            if step == 200:
                Path("elsewhere").mkdir()
                Path("run").rename("elsewhere/moved")
                shutil.copytree(whole.run_dir, "run")
                others.update(contents("run"))
                with pytest.raises(RunError, match="in use"), RunFolder("elsewhere/moved").locked():
                    pass

    whole = train(JOB)
    moved = train(JOB, run_dir="run", callbacks=Mover())
    assert moved.run_dir.samefile("elsewhere/moved")
    assert contents("run") == others
    assert RunFolder("elsewhere/moved").read_summary() == moved.summary
    assert final_state(moved.run_dir) == final_state(whole.run_dir)
    assert curves_of(moved.run_dir) == curves_of(whole.run_dir)


@pytest.mark.parametrize("pruned", [["policies/last.npz"], ["policies/last.npz", "summary.json"]])
def test_a_pruned_run_is_not_started_again(pruned):
    shutil.rmtree(train(JOB, run_dir="run").run_dir / "checkpoints")
    for name in pruned:
        Path("run", name).unlink()
    before = contents("run")
    with pytest.raises(RunError, match="lost its checkpoints"):
        per_dqn.train(resume="run", steps=600)
    assert contents("run") == before


def test_the_users_files_in_a_run_stay():
    folder = RunFolder(train("steps=100", run_dir="run"))
    names = "failure.txt", "summary.json.partial", "checkpoints/step-9-keep.npz"
    for name in (*names, "checkpoints/step-0-a.npz", "checkpoints/notes.partial"):
        Path("run", name).write_text("mine")
    per_dqn.train(resume="run", steps=300, checkpoint={"every": 50})
    folder.write_failure("a reason")
    assert list(contents("run").values()).count(b"mine") == 5


def test_our_own_failure_note_goes_when_the_run_goes_on():
    folder = RunFolder(train("steps=10", run_dir="run"))
    folder.write_failure("a reason")
    assert folder.read_failure() == "a reason"
    per_dqn.train(resume="run", steps=20)
    assert folder.read_failure() is None


def test_an_output_replaces_only_the_same_runs_unedited_output():
    def write(text, owner, force=False):
        Path(owner).mkdir(exist_ok=True)
        with output_file("out/model.onnx", owner, force) as path:
            path.write_text(text)

    write("first", "a")
    write("second", "a")
    with pytest.raises(SettingsError, match="--force"):
        write("third", "b")
    with pytest.raises(TypeError):
        write(None, "a")
    assert contents("out") == {Path("out/model.onnx"): b"second"}
    Path("out/model.onnx").write_text("the user's")
    with pytest.raises(SettingsError, match="--force"):
        write("fourth", "a")
    write("fifth", "a", force=True)
    assert contents("out") == {Path("out/model.onnx"): b"fifth"}


def test_a_long_curve_is_read_in_flat_memory():
    tag = 'info/a,"b"\nc'
    with open("metrics.csv", "wb") as file:
        file.write(table.HEADER)
        file.writelines(table.rows(step, 0.5, {tag: step}) for step in range(1, 10_001))
    tracemalloc.start()
    curves = RunFolder(".").read_curves(most=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert curves == {tag: [(end, 0.5, end - 1249.5) for end in (2500, 5000, 7500, 10_000)]}
    assert peak < 200_000  # The table has 350,000 bytes.
