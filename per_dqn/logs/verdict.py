"""From an estimate's measurements to `better`, `worse` or `inconclusive`, and to words."""

from collections.abc import Mapping
from typing import Any

from per_dqn.judge import Finding, number

LEAST_COVERAGE = 0.9
_SAME_RULE = 0.95  # The agreement from which the policy is the logged rule, but for its errors.

CAVEAT = (
    "No log shows what is not in its columns. If the logged rule acted on something else, or the "
    "system has changed since, the estimate can be wrong, so try the policy on a small scale first."
)
_VARY = "Log episodes in which a tenth or more of the actions are picked at random."


def decide(gain: Finding, miss: Finding, coverage: float, agreement: float) -> tuple[str, str]:
    """The verdict and its reason. `miss` is the evaluator's error on the logged rule's return."""
    if coverage < LEAST_COVERAGE:
        return "inconclusive", (
            f"The log covers only {coverage:.0%} of what the policy does, and a verdict needs "
            f"{LEAST_COVERAGE:.0%}. {_VARY}"
        )
    if agreement >= _SAME_RULE:
        return "inconclusive", (
            "The policy does what the logged rule did, and the log shows too little of anything "
            f"else. {_VARY}"
        )
    if miss.sign and abs(miss.mean) > abs(gain.mean):
        return "inconclusive", (
            f"The evaluator misses the log's own return by {number(abs(miss.mean))}, which is more "
            "than the difference. Log more episodes, and any state that the columns lack."
        )
    if not gain.sign:
        return "inconclusive", "The interval holds 0. Log more episodes to narrow it."
    side = "above" if gain.sign > 0 else "below"
    return "better" if gain.sign > 0 else "worse", f"The whole interval lies {side} 0."


def lines(estimate: Mapping[str, Any]) -> list[str]:
    """The summary's `estimate`, for the terminal."""
    verdict = f"Verdict: {estimate['verdict']}. {estimate['reason']}"
    span = f"not discounted, over up to {estimate['horizon']:,} steps"
    logged = f"The logged rule returns {number(estimate['logged_return'])} ({span})"
    if estimate["difference"] is None:
        return [f"{logged}.", verdict]
    gain = number(estimate["difference"])
    if interval := estimate["interval"]:  # An error that all evaluators share is not in it.
        gain += " ({} to {})".format(*map(number, interval))
    return [
        f"{logged}, and the policy an estimated {number(estimate['estimated_return'])}.",
        f"Difference: {gain}, on {estimate['held_out_episodes']:,} held-out episodes",
        f"Checks: the log covers {estimate['coverage']:.0%} of the policy's actions; the "
        f"evaluator gives {number(estimate['recovered_return'])} for the held-out episodes' "
        f"{number(estimate['held_out_return'])}",
        verdict,
        estimate["caveat"],
    ]
