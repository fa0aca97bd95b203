"""The recorded linear algebra against NumPy, with a border that must stay untouched."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import finish, start

from per_dqn.fused import algebra, sparse
from per_dqn.fused.program import Program
from per_dqn.fused.tiles import TILE_COLUMNS

sizes, wide = st.integers(1, 70), st.integers(2, 270)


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


@given(st.integers(1, 5), wide, wide, st.sampled_from(["forward", "weights", "inputs"]))
def test_a_sparse_product_gives_the_dense_ones_bits(blocks, inputs, outputs, use):
    rng, samples = np.random.default_rng(0), blocks * TILE_COLUMNS
    shapes = (outputs, inputs), (inputs, samples), (outputs, samples), (samples, inputs), (outputs,)
    weights, x, dy, turned, biases = arrays = [algebra.zeros(*shape) for shape in shapes]
    for array in arrays:
        array[:] = rng.normal(size=array.shape) * (rng.random(array.shape) < 0.5)
    turned[:] = x.T
    shape = {"forward": dy, "weights": weights, "inputs": x}[use].shape
    frames = algebra.zeros(2, shape[0] + 1, shape[1] + 1)
    found, expected = frames[:, :-1, :-1]
    if use == "forward":
        ours = sparse.product(found.T, x.T, weights.T, biases, relu=True)
        dense = algebra.product(expected, weights, x, biases[:, None], relu=True)
    elif use == "weights":
        ours, dense = sparse.product(found, dy, x.T), algebra.product(expected, dy, turned)
    else:
        ours = sparse.product(found.T, dy.T, weights, gate=x.T)
        dense = algebra.product(expected, weights.T, dy, gate=x)
    Program([ours, dense]).run()
    np.testing.assert_array_equal(*frames)


@given(sizes, sizes, st.sampled_from([np.float32, np.uint8]))
def test_a_transpose(rows, columns, dtype):
    source, frame = filled(rows, columns, dtype=dtype), algebra.matrix(columns + 1, rows)
    Program([algebra.transpose(frame[:-1], source, 0.5)]).run()
    np.testing.assert_array_equal(frame[:-1, :rows], source.T * 0.5)
    assert not frame[-1].any()


def test_a_program_cannot_be_copied_away_from_its_memory():
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(Program([]))


def test_the_tile_sizes_of_other_processors(tmp_path):
    script = (
        "from per_dqn.fused import vectors; vectors.HAS_AVX512 ^= True\n"
        f"import runpy; tests = runpy.run_path({__file__!r})\n"
        "for name in 'product', 'sparse_product_gives_the_dense_ones_bits', 'transpose':\n"
        "    tests[f'test_a_{name}']()"
    )
    code, output = finish(start("-c", f"import conftest; {script}", NUMBA_CACHE_DIR=tmp_path))
    assert code == 0, output
