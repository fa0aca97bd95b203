"""What one layer does to a batch, and to a single observation.

A batch lies as [feature, sample], with the samples padded to whole tiles, so that every product
runs along the batch, whatever the widths.
"""

from collections.abc import Iterator

import numpy as np

from per_dqn.fused import algebra
from per_dqn.fused.optimizer import Weights
from per_dqn.fused.program import Call
from per_dqn.fused.stack import Group, Layer, width

_NARROW = 4  # A layer this thin would leave most of each tile empty.
_FITS_THE_CACHE = 1 << 18  # Weights.
_BAND = 32


class Dense:
    def __init__(self, layer: Layer, relu: bool) -> None:
        self._layer, self._relu = layer, relu
        self.outputs = sum(width(*group) for group in layer)

    def forward(self, weights: Weights, x: np.ndarray, y: np.ndarray) -> Iterator[Call]:
        for group, reads, writes in self._shares():
            matrix, biases = weights(group)
            yield algebra.product(y[writes], matrix, x[reads], biases[:, None], self._relu)

    def forward_one(self, weights: Weights, x: np.ndarray, y: np.ndarray) -> Iterator[Call]:
        for group, reads, writes in self._shares():
            yield algebra.apply(y[writes], *weights(group), x[reads], self._relu)

    def weight_gradients(
        self, gradients: Weights, x: np.ndarray, dy: np.ndarray, scratch: algebra.Scratch
    ) -> Iterator[Call]:
        for group, reads, writes in self._shares():
            d_matrix, d_biases = gradients(group)
            yield algebra.row_sums(d_biases, dy[writes])
            if min(d_matrix.shape) <= _NARROW:
                yield algebra.row_dots(d_matrix, dy[writes], x[reads])
            else:
                inputs = d_matrix.shape[1]
                transposed = scratch("transposed", x.shape[1], inputs)
                yield algebra.transpose(transposed, x[reads])
                for band in _bands(d_matrix):
                    yield algebra.product(d_matrix[band], dy[writes][band], transposed[:, :inputs])

    def input_gradient(
        self, weights: Weights, x: np.ndarray, dx: np.ndarray, dy: np.ndarray
    ) -> Iterator[Call]:
        """Back through the ReLU that made `x` as well."""
        for group, reads, writes in self._shares():
            matrix, out = weights(group)[0], dx[reads]
            for band in _bands(matrix):
                so_far = out if band.start else algebra.ZERO
                yield algebra.product(out, matrix[band].T, dy[writes][band], so_far, gate=x[reads])

    def _shares(self) -> Iterator[tuple[Group, slice, slice]]:
        start = 0
        for index, group in enumerate(self._layer):
            inputs, outputs = group[0].weight.shape[1], width(*group)
            yield group, slice(index * inputs, (index + 1) * inputs), slice(start, start + outputs)
            start += outputs


class Convolution:
    """A batch's features run by line, pixel and channel, so a window is a few runs of rows.

    Each output pixel is then one product over those runs, with nothing unfolded. With `flattened`,
    the outputs run by channel first, as `nn.Flatten` gives them to the next layer.
    """

    def __init__(self, layer: Layer, shape: tuple[int, ...], flattened: bool) -> None:
        self._group, self._flattened = layer[0], flattened
        module = self._group[0]
        self._shape, self._kernel, self._stride = shape, module.kernel_size, module.stride
        sides = zip(shape[1:], self._kernel, self._stride, strict=True)
        self.shape = width(module), *((side - k) // stride + 1 for side, k, stride in sides)
        self.outputs = int(np.prod(self.shape))

    def forward(self, weights: Weights, x: np.ndarray, y: np.ndarray) -> Iterator[Call]:
        filters, biases = self._filters(weights)
        for pixel, window in self._windows():
            out = self._pixels(y)[pixel]
            yield algebra.product(out, filters, self._lines(x)[window], biases[:, None], relu=True)

    def forward_one(self, weights: Weights, x: np.ndarray, y: np.ndarray) -> Iterator[Call]:
        """Unfolds the image, so that the product can run along its pixels. Channels come first."""
        filters, biases = weights(self._group)
        channels, lines, pixels = self.shape
        windows = np.lib.stride_tricks.sliding_window_view(
            x.reshape(self._shape), self._kernel, (1, 2), writeable=True
        )[:, :: self._stride[0], :: self._stride[1]].transpose(3, 4, 0, 1, 2)
        unfolded = algebra.zeros(*windows.shape)
        for tap in np.ndindex(self._kernel):
            yield algebra.copy(unfolded[tap], windows[tap])
        yield algebra.product(
            y.reshape(channels, -1),
            filters.reshape(channels, -1),
            unfolded.reshape(-1, lines * pixels),
            biases[:, None],
            relu=True,
        )

    def weight_gradients(
        self, gradients: Weights, x: np.ndarray, dy: np.ndarray, scratch: algebra.Scratch
    ) -> Iterator[Call]:
        d_filters, d_biases = self._filters(gradients)
        channels, lines, pixels = self.shape
        samples, run, x_lines = x.shape[1], d_filters.shape[2], self._lines(x)
        d_pixels = self._pixels(dy).transpose(2, 0, 1, 3)  # [channel, line, pixel, sample]
        yield algebra.row_sums(d_biases, d_pixels.reshape(channels, -1, samples))
        # One line at a time, so that its transpose stays in the cache.
        transposed = scratch("transposed", samples, x_lines.shape[1])
        runs = np.lib.stride_tricks.sliding_window_view(transposed, run, 1).swapaxes(0, 1)
        runs = runs[:: self._stride[1] * self._shape[0]][:pixels]  # [pixel, sample, run]
        for index, x_line in enumerate(x_lines):
            yield algebra.transpose(transposed, x_line)
            for line in range(lines):
                if 0 <= (tap := index - line * self._stride[0]) < self._kernel[0]:
                    out = d_filters[:, tap]
                    so_far = out if line else algebra.ZERO
                    yield algebra.product(out, d_pixels[:, line], runs, so_far)

    def input_gradient(
        self, weights: Weights, x: np.ndarray, dx: np.ndarray, dy: np.ndarray
    ) -> Iterator[Call]:
        """Back through the ReLU that made `x` as well."""
        filters, _ = self._filters(weights)
        yield algebra.clear(dx)
        for pixel, window in self._windows():
            runs = zip(self._lines(dx)[window], self._lines(x)[window], strict=True)
            for tap, (out, gate) in enumerate(runs):
                yield algebra.product(
                    out, filters[:, tap].T, self._pixels(dy)[pixel], out, gate=gate
                )

    def _filters(self, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        filters, biases = weights(self._group)
        return filters.reshape(*filters.shape[:2], -1), biases  # [output, line, run]

    def _windows(self) -> Iterator[tuple[tuple[int, ...], tuple[slice, slice]]]:
        """Each output pixel, and what it sees of `_lines`."""
        (tall, wide), channels = self._kernel, self._shape[0]
        for pixel in np.ndindex(self.shape[1:]):
            top, left = pixel[0] * self._stride[0], pixel[1] * self._stride[1]
            yield pixel, (slice(top, top + tall), slice(left * channels, (left + wide) * channels))

    def _lines(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self._shape[1], -1, x.shape[1])  # [line, pixel and channel, sample]

    def _pixels(self, y: np.ndarray) -> np.ndarray:
        """[line, pixel, channel, sample]"""
        if self._flattened:
            return y.reshape(*self.shape, -1).transpose(1, 2, 0, 3)
        return y.reshape(*self.shape[1:], self.shape[0], -1)


def _bands(matrix: np.ndarray) -> list[slice]:
    """Walking down a large matrix's columns is slow, so it is taken a few rows at a time."""
    rows = len(matrix) if matrix.size <= _FITS_THE_CACHE else _BAND
    return [slice(start, start + rows) for start in range(0, len(matrix), rows)]
