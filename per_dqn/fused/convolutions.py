"""What a convolution and its ReLU do to a batch, and to a single observation."""

import math
from collections.abc import Iterator

import numpy as np

from per_dqn.fused import algebra, sparse
from per_dqn.fused.optimizer import Weights
from per_dqn.fused.program import Call
from per_dqn.fused.stack import Layer, is_convolution, width
from per_dqn.fused.strips import LINE
from per_dqn.fused.tiles import BLOCK, TILE_ROWS
from per_dqn.fused.workspace import Workspace


class Convolution:
    """A batch's features run by line, pixel and channel, so a window is a few runs of rows.

    Each output pixel is then one product over those runs, with nothing unfolded. With `flattened`,
    the outputs run by channel first, as `nn.Flatten` gives them to the next layer.
    """

    def __init__(
        self, layer: Layer, shape: tuple[int, ...], flattened: bool, space: Workspace
    ) -> None:
        self._group, self._flattened, self._space = layer[0], flattened, space
        module = self._group[0]
        self._shape, self._kernel, self._stride = shape, module.kernel_size, module.stride
        sides = zip(shape[1:], self._kernel, self._stride, strict=True)
        self.shape = width(module), *((side - k) // stride + 1 for side, k, stride in sides)

    def forward(self, weights: Weights, x: np.ndarray, y: np.ndarray) -> Iterator[Call]:
        filters, biases = self._filters(weights)
        windows, outputs, x_lines = list(self._windows()), self._pixels(y), self._lines(x)

        def calls(part: slice) -> Iterator[Call]:
            for pixel, window in windows[part]:
                yield algebra.product(
                    outputs[pixel], filters, x_lines[window], biases[:, None], True
                )

        yield from self._space.share(self._work(x), len(windows), 1, calls)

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

    def weight_gradients(self, gradients: Weights, x: np.ndarray, dy: np.ndarray) -> Iterator[Call]:
        d_filters, d_biases = self._filters(gradients)
        channels, lines, pixels = self.shape
        samples, run, x_lines = x.shape[1], d_filters.shape[2], self._lines(x)
        d_pixels = self._pixels(dy).transpose(2, 0, 1, 3)  # [channel, line, pixel, sample]

        def calls(part: slice) -> Iterator[Call]:
            yield algebra.row_sums(d_biases[part], d_pixels.reshape(channels, -1, samples)[part])
            # One line at a time, so that its transpose stays in the cache.
            transposed = self._space.scratch(f"transposed {part.start}", samples, x_lines.shape[1])
            runs = np.lib.stride_tricks.sliding_window_view(transposed, run, 1).swapaxes(0, 1)
            runs = runs[:: self._stride[1] * self._shape[0]][:pixels]  # [pixel, sample, run]
            for index, x_line in enumerate(x_lines):
                yield algebra.transpose(transposed, x_line)
                for line in range(lines):
                    if 0 <= (tap := index - line * self._stride[0]) < self._kernel[0]:
                        out = d_filters[part, tap]
                        so_far = out if line else algebra.ZERO
                        yield algebra.product(out, d_pixels[part, line], runs, so_far)

        yield from self._space.share(self._work(x), channels, TILE_ROWS, calls)

    def input_gradient(
        self, weights: Weights, x: np.ndarray, dx: np.ndarray, dy: np.ndarray
    ) -> Iterator[Call]:
        """Back through the ReLU that made `x` as well."""
        filters, _ = self._filters(weights)
        x_lines, d_lines, d_pixels = self._lines(x), self._lines(dx), self._pixels(dy)

        def calls(part: slice) -> Iterator[Call]:
            yield algebra.clear(d_lines[part].reshape(-1, x.shape[1]))
            for pixel, (lines, run) in self._windows():
                for line in range(max(lines.start, part.start), min(lines.stop, part.stop)):
                    out, taps = d_lines[line, run], filters[:, line - lines.start].T
                    yield algebra.product(out, taps, d_pixels[pixel], out, gate=x_lines[line, run])

        yield from self._space.share(self._work(x), len(x_lines), 1, calls)

    def _work(self, x: np.ndarray) -> int:
        return self._group[0].weight.numel() * math.prod(self.shape[1:]) * x.shape[1]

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


class BinaryConvolution(Convolution):
    """The first layer on images of switches, few of which are on, as in MinAtar.

    Its input is the stored bytes, one image a row. Each byte that is set adds a tap of every filter
    to the outputs around it, so the work follows the objects in the picture and not its size.
    """

    def __init__(
        self, layer: Layer, shape: tuple[int, ...], flattened: bool, space: Workspace, samples: int
    ) -> None:
        super().__init__(layer, shape, flattened, space)
        filters, lines, pixels = self.shape
        # [sample, pixel, filter]. The extra pixel takes what falls outside the image.
        rows = algebra.round_up(samples, BLOCK)
        self._sums = algebra.zeros(rows, lines * pixels + 1, filters)[:samples]
        self._taps = algebra.zeros(*self._kernel, shape[0], filters)
        channel, y, x, down, across, part = np.indices((*shape, *self._kernel, filters // LINE))
        y, x = y - down, x - across
        inside = (y >= 0) & (y < lines) & (x >= 0) & (x < pixels)
        pixel = np.where(inside, y * pixels + x, lines * pixels)
        tap = np.ravel_multi_index((down, across, channel), self._taps.shape[:3])
        pairs = np.stack([pixel, tap], -1) * (filters // LINE) + part[..., None]
        self._pairs = pairs.reshape(math.prod(shape), -1, 2).astype(np.uint32)

    @staticmethod
    def suits(layer: Layer) -> bool:
        module = layer[0][0]
        return is_convolution(layer) and module.stride == (1, 1) and width(module) % LINE == 0

    def forward(self, weights: Weights, x: np.ndarray, y: np.ndarray) -> Iterator[Call]:
        filters, biases = weights(self._group)
        taps, sums = self._taps.reshape(-1, len(biases)), self._sums.reshape(-1, len(biases))
        yield algebra.copy(taps, filters.reshape(len(biases), -1).T)
        yield algebra.fill(sums, biases)
        yield self._scatter(x, backward=False)
        for pixel, out in enumerate(self._by_pixel(y)):
            yield algebra.transpose(out, self._sums[:, pixel], relu=True)

    def weight_gradients(self, gradients: Weights, x: np.ndarray, dy: np.ndarray) -> Iterator[Call]:
        d_filters, d_biases = gradients(self._group)
        taps, d_pixels = self._taps.reshape(-1, len(d_biases)), self._by_pixel(dy)
        yield algebra.row_sums(d_biases, d_pixels.swapaxes(0, 1))
        for pixel, d_pixel in enumerate(d_pixels):
            yield algebra.transpose(self._sums[:, pixel], d_pixel[:, : len(x)])
        yield algebra.clear(self._sums[:, -1])
        yield algebra.clear(taps)
        yield self._scatter(x, backward=True)
        yield algebra.copy(d_filters.reshape(len(d_biases), -1).T, taps)

    def _scatter(self, images: np.ndarray, backward: bool) -> Call:
        sums, taps = self._sums.reshape(len(images), -1, LINE), self._taps.reshape(-1, LINE)
        return sparse.scatter(sums, images, taps, self._pairs, backward)

    def _by_pixel(self, y: np.ndarray) -> np.ndarray:
        """[pixel, filter, sample]"""
        return self._pixels(y).reshape(-1, self.shape[0], y.shape[1])
