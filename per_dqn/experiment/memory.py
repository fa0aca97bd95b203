"""Now footprint.py."""

from per_dqn.experiment.footprint import checked_task, limit, needed, weight_count

__all__ = ["checked_task", "limit", "needed", "weight_count"]
