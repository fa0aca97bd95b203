"""The window's ring against returns that are summed by hand, over whole episodes."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from per_dqn.replay import Field
from per_dqn.replay.fields import NextMask, Origin, Provenance, Span
from per_dqn.replay.n_step import NStepWindow


class Total(Field):
    name = "total"

    def over(self, values, gamma):
        return sum(values)


STEP = st.tuples(
    st.sampled_from([0.0, 1.0, -2.5, 1e6 + 1]),
    st.sampled_from(["on", "on", "on", "cut", "reload", "truncated", "terminated"]),
)


@given(st.lists(STEP, min_size=1, max_size=25), st.integers(1, 5), st.sampled_from([0.5, 1.0]))
def test_each_step_begins_one_transition_that_ends_after_n_or_at_a_cut(steps, n, gamma):
    steps, stored = [*steps, (0.0, "terminated")], []
    fields = [Span(), Origin(), Provenance(), NextMask(2), Total()]

    def new_window():
        return NStepWindow(
            n, gamma, lambda *usual, **extras: stored.append((usual, extras)), fields
        )

    window = new_window()
    for t, (reward, then) in enumerate(steps):
        extras = {"span": 1.0, "origin": 0.0, "provenance": (t, 0, 0, 1), "total": t}
        extras["next_mask"] = np.array([t % 2, t % 3], bool)
        step = np.float32([t]), t % 2, reward, np.float32([t + 1])
        if then in ("truncated", "terminated"):
            window.finish(*step, then == "terminated", **extras)
        else:
            window.push(*step, **extras)
        if then == "cut":
            window.cut(step[-1])
        if then == "reload":
            state, window = copy.deepcopy(window.state_dict()), new_window()
            window.load_state_dict(state)

    assert len(stored) == len(steps)
    for t, ((obs, action, total, next_obs, discount), extras) in enumerate(stored):
        last = next(
            k for k in range(t, t + n) if steps[k][1] not in ("on", "reload") or k == t + n - 1
        )
        powers, origin = gamma ** np.arange(last - t + 1), steps[t][0] * (steps[t][0] > 1e5)
        assert (obs[0], action, next_obs[0], extras["origin"]) == (t, t % 2, last + 1, origin)
        assert total == pytest.approx(powers @ [r - origin for r, _ in steps[t : last + 1]])
        assert discount == (steps[last][1] != "terminated") * gamma ** len(powers)
        assert (extras["span"], extras["total"]) == (powers.sum(), sum(range(t, last + 1)))
        assert list(extras["provenance"]) == [t, 0, 0, len(powers)]
        assert extras["next_mask"].tolist() == [last % 2 > 0, last % 3 > 0]
