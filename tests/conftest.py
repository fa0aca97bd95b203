import gc
import importlib.util
import logging
import os
import tempfile

import processes
import pytest
from hypothesis import HealthCheck, settings

from per_dqn.errors import SettingsError

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp()  # For the key that signs runs.
pytest.register_assert_rewrite("helpers")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    # By default, a tenth of the suite's time would go on looking for garbage.
    gc.freeze()
    gc.set_threshold(10_000, 10, 30)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except SettingsError as error:
        if "needs the box2d extra" in str(error) and not importlib.util.find_spec("Box2D"):
            pytest.skip("Box2D has no wheel here")
        raise


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture(autouse=True)
def _not_waiting_for_the_disk(monkeypatch):
    """That guards against a power cut, which no test makes."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def _leaving_no_process():
    yield
    processes.discard_all()


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs a command's main() in this process, and gives its exit code, stdout and stderr."""

    def run(*arguments, command="train"):
        monkeypatch.setattr("sys.argv", [f"{command}.py", *map(str, arguments)])
        monkeypatch.syspath_prepend(os.getcwd())  # Also undoes the command's own change to it.
        capfd.readouterr()
        code, logger = 0, logging.getLogger()
        level, handlers = logger.level, logger.handlers.copy()
        try:
            importlib.import_module(f"per_dqn.cli.{command}").main()
        except SystemExit as stop:
            code = stop.code
        finally:  # Hydra's --info turns on debug output, for every library.
            logger.setLevel(level)
            logger.handlers[:] = handlers
        return code, *capfd.readouterr()

    return run
