"""What a linear layer does to a batch, and to a single observation.

A batch lies as [feature, sample], with the samples padded to whole tiles, so that every product
runs along the batch, whatever the widths.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from per_dqn.fused import algebra, sparse
from per_dqn.fused.optimizer import Weights
from per_dqn.fused.program import Call
from per_dqn.fused.stack import Group, Layer, width
from per_dqn.fused.strips import STRIP
from per_dqn.fused.tiles import TILE_ROWS
from per_dqn.fused.workspace import Workspace

_NARROW = 4  # A layer this thin would leave most of each tile empty.
_FITS_THE_CACHE = 1 << 18  # Weights.
_BAND = 32
_REPAYS_TURNING = 64  # Samples. A sparse forward pass has to transpose the weights first.


class Dense:
    """The private methods each make one thread's `part` of one group's result."""

    _UNIT = TILE_ROWS

    def __init__(self, layer: Layer, relu: bool, space: Workspace) -> None:
        self._layer, self._relu, self._space = layer, relu, space
        self.shape = (sum(width(*group) for group in layer),)

    def forward(self, weights: Weights, x: np.ndarray, y: np.ndarray) -> Iterator[Call]:
        for group, reads, writes in self._groups():
            matrix, biases = weights(group)
            calls = partial(self._forward, y[writes], matrix, biases, x[reads])
            yield from self._space.share(matrix.size * x.shape[1], len(matrix), self._UNIT, calls)

    def forward_one(self, weights: Weights, x: np.ndarray, y: np.ndarray) -> Iterator[Call]:
        for group, reads, writes in self._groups():
            yield algebra.apply(y[writes], *weights(group), x[reads], self._relu)

    def weight_gradients(self, gradients: Weights, x: np.ndarray, dy: np.ndarray) -> Iterator[Call]:
        for group, reads, writes in self._groups():
            d_matrix, d_biases = gradients(group)
            yield algebra.row_sums(d_biases, dy[writes])
            calls = partial(self._weight_gradients, d_matrix, x[reads], dy[writes])
            yield from self._share_inputs(d_matrix, x, calls)

    def input_gradient(
        self, weights: Weights, x: np.ndarray, dx: np.ndarray, dy: np.ndarray
    ) -> Iterator[Call]:
        """Back through the ReLU that made `x` as well."""
        for group, reads, writes in self._groups():
            matrix = weights(group)[0]
            calls = partial(self._input_gradient, dx[reads], matrix, x[reads], dy[writes])
            yield from self._share_inputs(matrix, x, calls)

    def _forward(
        self, y: np.ndarray, matrix: np.ndarray, biases: np.ndarray, x: np.ndarray, part: slice
    ) -> Iterator[Call]:
        yield algebra.product(y[part], matrix[part], x, biases[part, None], self._relu)

    def _weight_gradients(
        self, d_matrix: np.ndarray, x: np.ndarray, dy: np.ndarray, part: slice
    ) -> Iterator[Call]:
        out, x = d_matrix[:, part], x[part]
        if min(d_matrix.shape) <= _NARROW:
            yield algebra.row_dots(out, dy, x)
        else:
            transposed = self._space.scratch(f"transposed {part.start}", x.shape[1], len(x))
            yield algebra.transpose(transposed, x)
            for band in _bands(d_matrix):
                yield algebra.product(out[band], dy[band], transposed[:, : len(x)])

    def _input_gradient(
        self, dx: np.ndarray, matrix: np.ndarray, x: np.ndarray, dy: np.ndarray, part: slice
    ) -> Iterator[Call]:
        for band in _bands(matrix):
            so_far = dx[part] if band.start else algebra.ZERO
            yield algebra.product(dx[part], matrix[band, part].T, dy[band], so_far, gate=x[part])

    def _share_inputs(self, matrix: np.ndarray, x: np.ndarray, calls: partial) -> Iterator[Call]:
        return self._space.share(matrix.size * x.shape[1], matrix.shape[1], STRIP, calls)

    def _groups(self) -> Iterator[tuple[Group, slice, slice]]:
        """Each with the rows that it reads and writes."""
        start = 0
        for index, group in enumerate(self._layer):
            inputs, outputs = group[0].weight.shape[1], width(*group)
            yield group, slice(index * inputs, (index + 1) * inputs), slice(start, start + outputs)
            start += outputs


class SparseDense(Dense):
    """A wide layer behind a ReLU. Going back, the zeros are those that its own ReLU leaves."""

    _UNIT = STRIP

    def _forward(
        self, y: np.ndarray, matrix: np.ndarray, biases: np.ndarray, x: np.ndarray, part: slice
    ) -> Iterator[Call]:
        if x.shape[1] < _REPAYS_TURNING:
            yield from super()._forward(y, matrix, biases, x, part)
        else:
            yield sparse.product(y[part].T, x.T, matrix[part].T, biases[part], relu=True)

    def _weight_gradients(
        self, d_matrix: np.ndarray, x: np.ndarray, dy: np.ndarray, part: slice
    ) -> Iterator[Call]:
        yield sparse.product(d_matrix[:, part], dy, x[part].T)

    def _input_gradient(
        self, dx: np.ndarray, matrix: np.ndarray, x: np.ndarray, dy: np.ndarray, part: slice
    ) -> Iterator[Call]:
        yield sparse.product(dx[part].T, dy.T, matrix[:, part], gate=x[part].T)


def _bands(matrix: np.ndarray) -> list[slice]:
    """Walking down a large matrix's columns is slow, so it is taken a few rows at a time."""
    rows = len(matrix) if matrix.size <= _FITS_THE_CACHE else _BAND
    return [slice(start, start + rows) for start in range(0, len(matrix), rows)]
