"""One layer's forward pass: our kernels against NumPy's BLAS, and against torch's and oneDNN."""

import json
import math
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn

from per_dqn.fused import algebra, sparse
from per_dqn.fused.convolutions import Convolution
from per_dqn.fused.program import Program
from per_dqn.fused.workspace import Workspace

RNG = np.random.default_rng(0)
DENSE = (64, 64, 64), (256, 256, 256), (1024, 128, 32), (3136, 512, 32), (1024, 1024, 256)
CONVOLUTIONS = ((4, 84, 84), 32, 8, 4), ((32, 20, 20), 64, 4, 2), ((64, 9, 9), 64, 3, 1)

Runners = dict[str, Callable[[], object]]


def dense(inputs: int, outputs: int, samples: int) -> tuple[str, int, Runners]:
    weights, x = _normal(algebra.zeros(outputs, inputs)), _activations(inputs, samples)
    y, rows = algebra.staggered(outputs, samples), x.T.copy()
    out = algebra.zeros(samples, outputs)
    tensors = [*map(torch.from_numpy, (rows, weights.T, out))]
    runners: Runners = {
        "tiles": Program([algebra.product(y, weights, x, relu=True)]).run,
        "skipping zeros": Program([sparse.product(y.T, x.T, weights.T, relu=True)]).run,
        "np.dot": partial(np.dot, rows, weights.T, out),
        "torch": partial(torch.mm, *tensors[:2], out=tensors[2]),
    }
    return f"{inputs} to {outputs}, batch {samples}", weights.size * samples, runners


def convolution(
    shape: tuple[int, ...], filters: int, kernel: int, stride: int, samples: int = 32
) -> tuple[str, int, Runners]:
    module = nn.Conv2d(shape[0], filters, kernel, stride).requires_grad_(False)
    layer = Convolution(((module,),), shape, False, Workspace(1))
    weights = _normal(algebra.zeros(filters, kernel, kernel, shape[0])), algebra.zeros(filters)
    x, y = _activations(math.prod(shape), samples), algebra.matrix(math.prod(layer.shape), samples)
    images = torch.rand(samples, *shape).contiguous(memory_format=torch.channels_last)
    module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    runners: Runners = {
        "tiles": Program(layer.forward(lambda _: weights, x, y)).run,
        "torch": partial(module, images),
    }
    work = module.weight.numel() * math.prod(layer.shape[1:]) * samples
    return f"{filters} filters of {shape[0]}x{kernel}x{kernel}, batch {samples}", work, runners


def gigaflops(multiply_adds: int, runners: Runners) -> dict[str, float]:
    """Each one's best turn. Skipped zeros count as done."""
    best = dict.fromkeys(runners, math.inf)
    for _ in range(20):
        for name, run in runners.items():
            best[name] = min(best[name], *timeit.repeat(run, number=1, repeat=3))
    return {name: 2 * multiply_adds / seconds / 1e9 for name, seconds in best.items()}


def _normal(array: np.ndarray) -> np.ndarray:
    array[:] = RNG.normal(size=array.shape)
    return array


def _activations(features: int, samples: int) -> np.ndarray:
    """Half of them are zero, as behind a ReLU."""
    x = _normal(algebra.staggered(features, samples))
    return np.maximum(x, 0, out=x)


if __name__ == "__main__":
    layers = [*(dense(*sizes) for sizes in DENSE), *(convolution(*sizes) for sizes in CONVOLUTIONS)]
    print(json.dumps({title: gigaflops(work, runners) for title, work, runners in layers}))
