"""Whether a policy is better than the logged rule, from episodes that it has not learned from.

Each held-out episode gives a doubly robust estimate of the gain: what the evaluator expects of the
new policy, corrected by the evaluator's errors on the steps where the log agrees with that policy.
Four evaluators each leave out a quarter of the other episodes, and their disagreement counts too.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from per_dqn.adapt import features
from per_dqn.agents.learner import Learner
from per_dqn.judge import Episode, Finding, judge
from per_dqn.logs import verdict
from per_dqn.logs.fitted_q import FittedQ, Predictions, Sample
from per_dqn.logs.log import Log, Spans
from per_dqn.logs.plan import FEWEST_EPISODES, Plan
from per_dqn.networks.layers import evaluating

_LEAST_AGREEMENT = 0.02  # From here on, the log covers what the policy does in a state.
_NEAR = 0.2  # Continuous actions in [-1, 1] that lie this far apart agree by 0.6.
_MOST_STEPS = 500_000  # That the evaluators learn from, and that they judge.
_EVALUATORS, _UPDATES = 4, 4000
_ROWS_AT_A_TIME = 20_000
_MEASURED = "estimated_return", "difference", "interval", "coverage", "agreement"
_CHECKED = "held_out_return", "recovered_return"


def estimate(
    plan: Plan, learner: Learner, rng: np.random.Generator, compile_: Callable[[FittedQ], Any]
) -> dict[str, Any]:
    """The summary's `estimate`."""
    log, horizon = plan.log, int(plan.spans.length.max())
    learned, held_out = _at_most(plan.learned, rng), _at_most(plan.held_out, rng)
    logged = float(log.returns(plan.spans).mean())
    found = dict.fromkeys(("verdict", "reason", *_MEASURED, *_CHECKED)) | {
        "logged_return": logged,
        "discounted": False,
        "horizon": horizon,
        "held_out_episodes": held_out.size,
        "caveat": verdict.CAVEAT,
    }
    if not held_out.size:
        reason = (
            f"There are too few episodes to hold any out. Log {FEWEST_EPISODES} or more, in place "
            f"of {plan.spans.size:,}."
        )
        return found | {"verdict": "inconclusive", "reason": reason}

    sample, episode = _sample(log, held_out, learner, horizon)
    predicted = [
        _fitted(part, learner, horizon, rng, compile_).predict(sample)
        for part in _folds(*_sample(log, learned, learner, horizon), rng)
    ]
    mean, returns = Predictions(*np.mean(predicted, 0)), log.returns(held_out)
    by_step = [gains(sample, each._replace(agreement=mean.agreement)) for each in predicted]
    gain = judged_together(np.array([np.bincount(episode, each) for each in by_step]))
    recovered = mean.rules[np.cumsum(held_out.length) - held_out.length]
    coverage = float(np.mean(mean.agreement >= _LEAST_AGREEMENT))
    agreement = float(sample.agreement.mean())
    word, reason = verdict.decide(gain, _judged(recovered - returns), coverage, agreement)
    return found | {
        "verdict": word,
        "reason": reason,
        "estimated_return": logged + gain.mean,
        "difference": gain.mean,
        "interval": gain.interval and list(gain.interval),
        "coverage": coverage,
        "agreement": agreement,
        "held_out_return": float(returns.mean()),
        "recovered_return": float(recovered.mean()),
    }


def gains(sample: Sample, predicted: Predictions) -> np.ndarray:
    """For each step, what the policy's action gains over the logged one (Kakade and Langford).

    The evaluator's error on the logged action is seen. Weighted by how much likelier the policy is
    to act so, it stands for the error on the policy's action, which is not.
    """
    errors = sample.reward + predicted.after - predicted.taken
    weights = sample.agreement / np.maximum(predicted.agreement, _LEAST_AGREEMENT)
    return predicted.chosen - predicted.taken + (weights - 1) * errors


def judged_together(gains: np.ndarray) -> Finding:
    """`gains` is [evaluators, episodes]. The interval reaches as much further as they differ."""
    found, means = _judged(gains.mean(0)), gains.mean(1)
    if not found.interval:
        return found
    low, high = np.add(found.interval, [means.min(), means.max()]) - found.mean
    return found._replace(interval=(float(low), float(high)))


def _folds(sample: Sample, episode: np.ndarray, rng: np.random.Generator) -> Iterator[Sample]:
    left_out_by = (rng.permutation(episode.max() + 1) % _EVALUATORS)[episode]
    for evaluator in range(_EVALUATORS):
        yield Sample(*(column[left_out_by != evaluator] for column in sample))


def _judged(values: np.ndarray) -> Finding:
    return judge([Episode(value) for value in values.tolist()])


def _fitted(
    sample: Sample,
    learner: Learner,
    horizon: int,
    rng: np.random.Generator,
    compile_: Callable[[FittedQ], Any],
) -> FittedQ:
    evaluator, going = FittedQ(sample, learner.task.actions, horizon), sample.goes_on
    compile_(evaluator)
    tells_time = going.any() and features.has_clock(sample.obs[going], sample.next_obs[going])
    evaluator.fit(_UPDATES, rng, any_horizon=not tells_time)
    return evaluator


def _at_most(spans: Spans, rng: np.random.Generator) -> Spans:
    order = rng.permutation(spans.size)
    return spans.take(np.sort(order[np.cumsum(spans.length[order]) <= _MOST_STEPS]))


def _sample(log: Log, spans: Spans, learner: Learner, horizon: int) -> tuple[Sample, np.ndarray]:
    """Also returns each step's episode. One that was cut off is judged over its own length."""
    steps = log.steps(spans, learner.task)
    (obs, choice), (next_obs, next_choice) = (
        _seen(learner, x) for x in (steps.obs, steps.next_obs)
    )
    left = np.where(spans.terminates, horizon, spans.length)[steps.span] - steps.time
    if learner.task.actions.kind == "discrete":
        agreement = (steps.action == choice).astype(np.float32)
    else:
        agreement = np.exp(-0.5 * np.square((steps.action - choice) / _NEAR).mean(1))
    own = obs, steps.action, steps.reward, next_obs, ~steps.terminal, left
    return Sample(*own, choice, next_choice, agreement), steps.span


@torch.no_grad()
def _seen(learner: Learner, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The observations as the networks take them, and the policy's action for each."""
    inputs, choices = [], []
    with learner.without_noise(), evaluating(learner.networks):
        for rows in torch.from_numpy(stored).split(_ROWS_AT_A_TIME):
            inputs.append(learner.inputs(rows.to(learner.device)))
            choices.append(learner.policy(inputs[-1]))
    return torch.cat(inputs).float().cpu().numpy(), torch.cat(choices).cpu().numpy()
