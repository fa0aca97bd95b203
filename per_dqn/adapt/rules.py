"""Each rule, as a pure function of measurements. None means that it has nothing to say yet."""

import math

from per_dqn.adapt.decisions import Ruling

LONGEST_UNDISCOUNTED = 2000  # Steps. Over more, an episode's noise drowns the effect of an action.
_LOWEST_GAMMA = 0.95  # The shortest way may be that of a fortunate start, and others far longer.
_UNFORESEEN = 0.1  # The share of some feature's changes that earns the control variate a trial.
_DENSE = 0.1  # The share of steps with an unusual reward. Rarer ones need long returns to spread.
SHORTEST_TRIAL, _LONGEST_TRIAL = 1000, 5000  # Updates.
# The factors by which the variance of TD errors must fall: for the trial to go on, and to succeed.
_PROMISING, _WORTHWHILE = 1.03, 1.3


def discount(usual: float, longest: float, states_recur: bool, shortest_way: int) -> Ruling:
    """`longest` is the longest episode, or inf unless all have terminated.

    `shortest_way` is that to the goal, where only speed is left to choose; otherwise 0.
    """
    if shortest_way and (lower := max(_LOWEST_GAMMA, 1 - 3 / shortest_way)) < usual:
        reason = f"play loops, only the goal pays, and it is {shortest_way:,} steps away"
        return Ruling("agent.gamma", lower, reason)
    if states_recur:
        reason = "no feature counts the time, so a policy could put off the end for ever"
    elif longest == math.inf:
        reason = "not all episodes are seen to terminate"
    elif longest > LONGEST_UNDISCOUNTED:
        reason = f"an episode has lasted {longest:,} steps, too long to sum undiscounted"
    else:
        reason = f"the observation shows the time, and all episodes end within {longest:,} steps"
        return Ruling("agent.gamma", 1.0, reason)
    return Ruling("agent.gamma", usual, reason)


def finite_horizon(length: int, is_on: bool) -> Ruling | None:
    """`length` is that of every episode, where the observation tells the step; otherwise 0."""
    if length:
        reason = f"every episode has {length:,} steps, and the observation tells which one it is"
        return Ruling("agent.finite_horizon", True, reason)
    reason = "episodes differ in length, or in what they show at a step"
    return Ruling("agent.finite_horizon", False, reason) if is_on else None


def random_play(rewards_vary: bool, step: int, steps: int) -> Ruling:
    if rewards_vary:
        return Ruling("agent.random_steps", step, "rewards vary, so the values now guide play")
    reason = "no reward has varied, so the values will guide play only once one does"
    return Ruling("agent.random_steps", steps, reason)


def outliers(example: tuple[int, float] | None) -> Ruling | None:
    """`example` is a feature's number, and a value of it that lies far outside its usual range."""
    if example is None:
        return None
    reason = f"feature {example[0]} has read {example[1]:.4g}, far outside its usual range"
    return Ruling("normalize.ignore_outliers", True, reason)


def reward_clipping(example: tuple[float, float] | None) -> Ruling | None:
    """`example` is a reward that lies beyond the threshold, and that threshold."""
    if example is None:
        return None
    reason = "a reward of {:.4g} is rare, and counts as {:.4g} until it recurs".format(*example)
    return Ruling("normalize.clip_rare_rewards", True, reason)


def reward_centering(length: int, terminates: bool, gamma: float, is_on: bool) -> Ruling | None:
    """`length` is that at which every episode terminates, or 0.

    Taking the same amount off each reward is harmless only if no policy can collect more of them.
    """
    key = "normalize.center_rewards"
    if length:
        return Ruling(key, True, f"every episode has {length:,} steps, whatever the policy does")
    if not terminates and gamma < 1:
        return Ruling(key, True, "no episode has terminated, so an offset favours no policy")
    reason = "episodes differ in length, so an offset would change the task"
    return Ruling(key, False, reason) if is_on else None


def value_bounds(low: float, high: float) -> Ruling | None:
    """They are what the rewards so far could add up to."""
    if not (math.isfinite(low) or math.isfinite(high)):
        return None
    return Ruling("agent.bound_values", True, "the rewards seen so far limit what a value can be")


def control_variate_trial(unforeseen: float, unusual_rewards: float) -> Ruling:
    """The shares of the noisiest feature's changes, and of the steps, that are so."""
    if unforeseen <= _UNFORESEEN:
        reason = "the next observation can be foreseen, so a control variate has nothing to remove"
    elif unusual_rewards <= _DENSE:
        reason = "rewards are rare, and need longer returns than a control variate allows"
    else:
        reason = f"a control variate is on trial: {min(unforeseen, 1):.0%} of a feature's changes"
        return Ruling("agent.n_step", 1, f"{reason} are noise")
    return Ruling("agent.remove_luck", False, reason)


def control_variate(plain: float, corrected: float, updates: int) -> Ruling | None:
    """From the mean squares of the trial's TD errors, without the control variate and with it."""
    if updates < SHORTEST_TRIAL:
        return None
    share = max(1 - corrected / plain, 0) if plain else 0
    removes = f"of the TD errors' variance after {updates:,} updates"
    if plain > _WORTHWHILE * corrected:
        return Ruling("agent.remove_luck", True, f"a control variate removes {share:.0%} {removes}")
    if plain <= _PROMISING * corrected or updates >= _LONGEST_TRIAL:
        reason = f"a control variate removes only {share:.0%} {removes}"
        return Ruling("agent.remove_luck", False, reason)
    return None


def advantage_learning(play_loops: bool) -> Ruling | None:
    reason = "play has gone round in a loop, which wider gaps between actions prevent"
    return Ruling("agent.advantage_learning", True, reason) if play_loops else None


def seeking(shortest_way: int) -> Ruling:
    if shortest_way:
        reason = "only speed is left to choose, so most episodes seek that long and end greedily"
    else:
        reason = "more than speed is at stake, so episodes seek to their end"
    return Ruling("agent.seek_steps", shortest_way, reason)
