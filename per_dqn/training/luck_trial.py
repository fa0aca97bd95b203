"""Decides from the data whether a run takes the luck out of its targets."""

import numpy as np
import torch

from per_dqn.agents.luck import NOISY, Luck, Stage
from per_dqn.networks.scaling import Scaling
from per_dqn.replay import Batch

_FEWEST_ROWS = 400
_FEATURES = 100
_JUMPS = 3  # A law may have this many.
_UNFORESEEN = 0.1  # The share of some sensor's changes that earns a trial.
_SHORTEST_TRIAL, _LONGEST_TRIAL = 1000, 5000  # Updates.
# The factors by which the variance of TD errors must fall: for the trial to go on, and to succeed.
_PROMISING, _WORTHWHILE = 1.03, 1.5
_DENSE = 0.1  # The share of steps with an unusual reward. Rarer ones need long returns to spread.


def review(luck: Luck, scaling: Scaling, sample: Batch, numeric: np.ndarray) -> None:
    """A quick look spares a deterministic task the trial, and the trial one whose noise is idle."""
    if luck.stage == Stage.UNTESTED:
        _look(luck, scaling, sample, numeric)
    elif luck.stage == Stage.ON_TRIAL and luck.trial_updates >= _SHORTEST_TRIAL:
        with_luck, without = luck.errors.cpu().tolist()
        if with_luck > _WORTHWHILE * without:
            luck.turn_on()
        elif with_luck <= _PROMISING * without or luck.trial_updates >= _LONGEST_TRIAL:
            luck.stage = Stage.OFF
    scaling.one_step.fill_(luck.learns)


def unforeseen(obs: np.ndarray, action: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The share of the variance of each sensor's changes that no quick guess foresees."""
    # A regression misses sharp laws, such as an hour's return to 0, which neighbours show.
    misses = [_after_regression(obs, action, changes)]
    for first in 0 * action, action:
        order = np.lexsort((obs, np.broadcast_to(first[:, None], obs.shape)), axis=0)
        steps = np.abs(np.diff(np.take_along_axis(changes, order, 0), axis=0))
        misses.append(np.sort(steps, 0)[:-_JUMPS] / 2**0.5)
    return np.min([(each**2).mean(0) for each in misses], 0) / np.maximum(changes.var(0), 1e-6)


def _after_regression(obs: np.ndarray, action: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """What a regression on random features misses in each row, when fitted to the others."""
    rng = np.random.default_rng(0)
    taken = rng.normal(size=(action.max() + 1, _FEATURES))[action]
    mixed = obs @ rng.normal(size=(obs.shape[1], _FEATURES)) / obs.shape[1] ** 0.5
    features = np.hstack([obs, taken[:, :20], np.tanh((mixed + taken) / 2)])
    features, changes = features - features.mean(0), changes - changes.mean(0)
    solved = np.linalg.solve(features.T @ features + 1e-3 * np.eye(features.shape[1]), features.T)
    leverage = (features * solved.T).sum(1, keepdims=True)
    return (changes - features @ (solved @ changes)) / (1 - leverage)


def _look(luck: Luck, scaling: Scaling, sample: Batch, numeric: np.ndarray) -> None:
    rows = (sample.span == 1) & (sample.discount > 0)
    if rows.sum() < _FEWEST_ROWS:
        return

    def tensors(*columns: np.ndarray) -> list[torch.Tensor]:
        return [torch.from_numpy(column[rows]).to(luck.unit.device) for column in columns]

    obs, next_obs = map(scaling.observations, tensors(sample.obs, sample.next_obs))
    origin = scaling.origin(sample) + 0 * sample.span
    reward = scaling.rewards(*tensors(sample.reward, sample.discount, sample.span, origin))
    outcomes = torch.cat([next_obs - obs, reward.unsqueeze(1)], 1)
    sizes = outcomes.std(0)
    luck.unit.copy_(torch.where(sizes > 1e-3, sizes, 1.0))
    obs_rows, changes = (each.cpu().numpy().astype(float) for each in (obs, outcomes[:, :-1]))
    shares = unforeseen(obs_rows, sample.action[rows], changes)
    luck.modelled.copy_(torch.from_numpy(shares > NOISY))
    dense = (reward != reward.median()).float().mean() > _DENSE
    luck.stage = Stage.ON_TRIAL if dense and shares[numeric].max() > _UNFORESEEN else Stage.OFF
