"""What the curves show of learning and of replay."""

import numpy as np
import torch

from per_dqn.replay import PrioritizedReplayBuffer
from per_dqn.training.loop import Trainer

_HISTOGRAM_ITEMS = 2048


def scalars(trainer: Trainer) -> dict[str, float]:
    """The schedules now, and means over the last few updates."""
    step = trainer.step
    values = {
        "replay/beta": trainer.beta.at(step),
        "replay/size": len(trainer.replay),
        "train/learning_rate": trainer.lr.at(step),
        **trainer.collector.metrics(step),
        **trainer.learner.logged.take_means(),
    }
    if recent := trainer.recent_updates.columns():
        ids, weights, errors, added, loss, value = recent
        learner = trainer.learner
        learned = torch.tensor(value.mean(), dtype=torch.float32, device=learner.device)
        values |= {
            "train/loss": loss.mean(),
            "train/q_value": learner.scaling.in_users_units(learned).item(),
            "train/td_error": errors.mean(),
            "replay/effective_sample_size": effective_sample_size(weights).mean(),
            "replay/mean_weight": weights.mean(),
            "replay/sample_age": (added[:, None] - 1 - ids).mean(),
        }
    return values


def histograms(trainer: Trainer) -> dict[str, np.ndarray]:
    if not (recent := trainer.recent_updates.columns()):
        return {}
    return {
        "replay/priorities": _log_priorities(trainer.replay),
        "replay/weights": recent[1].ravel(),
    }


def effective_sample_size(weights: np.ndarray) -> np.ndarray:
    """Kish's measure for each batch, as a share of it: 1 when all weights are equal."""
    weights = weights.astype(float)  # All are 0 where a batch of sequences has no step to score.
    return weights.mean(-1) ** 2 / np.square(weights).mean(-1).clip(1e-300)


def _log_priorities(replay: PrioritizedReplayBuffer) -> np.ndarray:
    """log10 of how much likelier items are than under uniform replay, across the buffer."""
    size = len(replay)
    ids = np.arange(replay.added - size, replay.added, -(-size // _HISTOGRAM_ITEMS))
    return np.log10(np.maximum(replay.probabilities(ids) * size, 1e-12))
