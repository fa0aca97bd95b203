"""What a run keeps of itself: checkpoints, and its last and best policies."""

import errno
from typing import Any

from per_dqn.errors import RunError
from per_dqn.run.archive import read_entry
from per_dqn.run.folder import RunFolder
from per_dqn.training.console import Console
from per_dqn.training.loop import Trainer
from per_dqn.training.recorder import Recorder

_SCORING = "episodes", "max_steps"  # The keys under `eval` that a score depends on.


class Keeper:
    """`description` is stored with the weights. The rest of its attributes are checkpointed."""

    def __init__(
        self,
        trainer: Trainer,
        recorder: Recorder,
        description: dict[str, Any],
        folder: RunFolder,
        console: Console,
    ) -> None:
        self._trainer, self._recorder, self._description = trainer, recorder, description
        self.folder, self._console = folder, console
        self.best: dict[str, Any] | None = None
        self.evaluation_due = False
        self.limit_changed_at: int | None = None  # The first evaluation with another `max_steps`.
        self.logged: dict[str, Any] = {}  # How far the curves had come.

    def restore(self) -> None:
        """Load the newest sound checkpoint, if there is one."""
        self.folder.restore(self._load, self._console.warn)

    def save(self, broken_off: bool = False) -> None:
        """`broken_off` says that the step was not completed."""
        self._trainer.learner.check_finite()
        try:
            self._save(broken_off)
        except RunError as error:
            full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if not (full and self.folder.drop_spare_checkpoint()):
                raise
            self._console.warn("the disk is full, so the older of two checkpoints gives way")
            self._save(broken_off)

    def offer(self, score: float) -> bool:
        """Whether the present policy is now the best. A tie goes to it, since it has seen more."""
        best, step = self.best, self._trainer.step
        if best and (changed := self._changed_scoring()):
            name = f"best-before-{step}"
            self.folder.write_policy(name, self._description | best)
            self._console.warn(
                f"eval.{changed[0]} has changed, so the best score starts anew; the best policy "
                f"so far is kept as {self.folder.policy_file(name)}"
            )
            self.limit_changed_at = step if "max_steps" in changed else self.limit_changed_at
        elif best and score < best["return"]:
            return False
        self.best = {**self._policy(), "return": score, "settings": self._description["settings"]}
        return True

    def write_last(self) -> None:
        self.folder.write_policy("last", self._description | self._policy())

    def write_best(self) -> None:
        if self.best:
            self.folder.write_policy("best", self._description | self.best)

    def _save(self, broken_off: bool) -> None:
        state = {
            "settings": self._description["settings"],
            "trainer": self._trainer.state_dict(),
            **self._recorder.state_dict(),
            **self._recorder.metrics.state_dict(),
            "best": self.best,
            "evaluation_due": self.evaluation_due,
            "limit_changed_at": self.limit_changed_at,
            "broken_off": broken_off,
        }
        self.folder.write_checkpoint(self._trainer.step, state)
        self.write_last()

    def _load(self, state: dict[str, Any]) -> None:
        warnings = self._trainer.load_state_dict(state["trainer"])
        if state.get("broken_off"):
            warnings.append(
                f"step {self._trainer.step:,} was broken off midway, so from here this run "
                "differs from an unbroken one"
            )
        for warning in warnings:
            self._console.warn(warning)
        self._recorder.load_state_dict(state)
        self.logged = {key: value for key, value in state.items() if key.startswith("log_")}
        self.best, self.limit_changed_at = state["best"], state.get("limit_changed_at")
        self.evaluation_due = state["evaluation_due"]
        if self.best and "settings" not in self.best:  # Format 1 has them in the policy alone.
            stored = read_entry(self.folder.policy_file("best"), "settings")
            self.best["settings"] = stored or self.folder.read_settings().as_dict()

    def _changed_scoring(self) -> list[str]:
        assert self.best is not None
        then, now = self.best["settings"]["eval"], self._description["settings"]["eval"]
        return [key for key in _SCORING if then[key] != now[key]]

    def _policy(self) -> dict[str, Any]:
        learner, stored = self._trainer.learner, {}
        for name, module in ("weights", learner.policy), ("scaling", learner.scaling):
            stored[name] = {k: v.to("cpu", copy=True) for k, v in module.state_dict().items()}
        return {"step": self._trainer.step, **stored}
