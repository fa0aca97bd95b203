"""The recorded linear algebra against NumPy, with a border that must stay untouched."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from per_dqn.fused import algebra
from per_dqn.fused.program import Program

sizes = st.integers(1, 70)


def filled(*shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    array = algebra.zeros(*shape, dtype=dtype)
    array[:] = np.random.default_rng(shape).integers(0 if dtype == np.uint8 else -4, 5, shape)
    return array


@given(sizes, sizes, sizes, st.integers(1, 3), st.sampled_from(["bias", "relu", "gate", "add"]))
def test_a_product(rows, columns, terms, groups, finish):
    a, b = filled(terms, groups, rows).T, filled(groups, terms, columns)
    frame, gate, bias = filled(rows + 1, columns + 1), filled(rows, columns), filled(rows, 1)
    out, expected, plain = frame[:-1, :-1], frame.copy(), np.einsum("rgt,gtc->rc", a, b)
    options, expected[:-1, :-1] = {
        "bias": ({"plus": bias}, plain + bias),
        "relu": ({"plus": bias, "relu": True}, np.maximum(plain + bias, 0)),
        "gate": ({"gate": gate}, plain * (gate > 0)),
        "add": ({"plus": out}, plain + out),
    }[finish]
    Program([algebra.product(out, a, b, **options)]).run()
    np.testing.assert_array_equal(frame, expected)


@given(sizes, sizes, st.sampled_from([np.float32, np.uint8]))
def test_a_transpose(rows, columns, dtype):
    source, frame = filled(rows, columns, dtype=dtype), algebra.matrix(columns + 1, rows)
    Program([algebra.transpose(frame[:-1], source, 0.5)]).run()
    np.testing.assert_array_equal(frame[:-1, :rows], source.T * 0.5)
    assert not frame[-1].any()


def test_a_program_cannot_be_copied_away_from_its_memory():
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(Program([]))
