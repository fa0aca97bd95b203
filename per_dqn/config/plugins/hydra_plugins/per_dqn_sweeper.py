"""A sweeper for jobs that are chosen already. Hydra takes sweepers from this package only."""

from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig, OmegaConf


class ListSweeper(Sweeper):
    """Launches the task's own `job_overrides`.

    Hydra's basic sweeper takes a whole grid or nothing. Ours lacks the jobs that are refused or
    finished, and each of its jobs has the overrides that its environment picked.
    """

    def __init__(self, **_basic_options: Any) -> None:
        pass

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self.config, self._jobs = config, task_function.job_overrides
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        assert self.config is not None
        assert self.launcher is not None
        folder = Path(self.config.hydra.sweep.dir)
        folder.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(self.config, folder / "multirun.yaml")
        size = self.config.hydra.sweeper.get("max_batch_size") or len(self._jobs)
        for first in range(0, len(self._jobs), size):
            for result in self.launcher.launch(self._jobs[first : first + size], first):
                _ = result.return_value  # Raises what the job raised.
