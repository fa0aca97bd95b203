"""What `per_dqn.evaluate` gives."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from per_dqn.training.intervals import mean_interval


@dataclass(frozen=True, repr=False)
class Score:
    """One number for each episode: a return, or the difference between two."""

    values: list[float]
    success_rate: float | None = None
    note: str = ""  # Says so if episodes were cut short.

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% interval for the mean. One episode gives none."""
        return mean_interval(self.values)

    def __repr__(self) -> str:
        return f"{self.mean:.2f} {self.details}"

    @property
    def details(self) -> str:
        interval = self.interval
        spread = "95% interval {:.2f} to {:.2f}".format(*interval) if interval else "no interval"
        success = "" if self.success_rate is None else f"; success rate {self.success_rate:.0%}"
        return f"({spread}){success} {self.note}".strip()


@dataclass(frozen=True, repr=False)
class Evaluation:
    """`baselines` may have "random", "constant" and "rule", each on the policy's own episodes."""

    env: str
    which: str
    policy: Score
    baselines: dict[str, Score] = field(default_factory=dict)
    constant_action: object = None
    dataset: Path | None = None

    @property
    def differences(self) -> dict[str, Score]:
        """The policy's return less each baseline's, episode by episode."""
        ours = self.policy.values
        return {
            name: Score([own - other for own, other in zip(ours, theirs.values, strict=True)])
            for name, theirs in self.baselines.items()
        }

    def __repr__(self) -> str:
        count = len(self.policy.values)
        episodes = f"{count} episode{'' if count == 1 else 's'}"
        lead = f"{self.env}, {self.which} policy: mean return {self.policy.mean:.2f}"
        lines = [f"{lead} over {episodes} {self.policy.details}"]
        always = f"Always {self.constant_action}"
        labels = {"random": "Random play", "constant": always, "rule": "Your rule"}
        for name, difference in self.differences.items():
            lines.append(f"{labels[name]}: {self.baselines[name]}")
            lines.append(f"  the policy less that: {difference}, so {_verdict(difference)}")
        return "\n".join(lines)


def _verdict(difference: Score) -> str:
    low, high = difference.interval or (0, 0)
    if low > 0 or high < 0:
        return f"the policy is {'better' if low > 0 else 'worse'}"
    return "these episodes can't tell them apart"
