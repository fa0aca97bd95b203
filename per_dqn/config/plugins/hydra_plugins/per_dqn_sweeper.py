"""A sweeper for jobs that are chosen already. Hydra takes sweepers from this package only."""

from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper


class ListSweeper(Sweeper):
    """Launches the task's own `job_overrides`, where Hydra's takes a whole grid or nothing."""

    def __init__(self, max_batch_size: int | None = None, **_others: Any) -> None:
        self._batch_size = max_batch_size

    def setup(self, **context: Any) -> None:
        self._jobs = context["task_function"].job_overrides
        self._launcher = Plugins.instance().instantiate_launcher(**context)

    def sweep(self, arguments: list[str]) -> None:
        size = self._batch_size or len(self._jobs)
        for first in range(0, len(self._jobs), size):
            for result in self._launcher.launch(self._jobs[first : first + size], first):
                _ = result.return_value  # Raises what the job raised.
