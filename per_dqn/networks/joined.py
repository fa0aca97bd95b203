"""For observations that hold images beside other parts."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]


class Unpack(nn.Module):
    """From the stored bytes of several parts to one row of floats."""

    def __init__(self, sizes: Sequence[int], as_floats: Sequence[bool]) -> None:
        super().__init__()
        self._sizes, self._as_floats = list(sizes), as_floats

    def forward(self, packed: Tensor) -> Tensor:
        parts = zip(packed[:, 0].split(self._sizes, 1), self._as_floats, strict=True)
        return torch.cat([_floats(part) if floats else part.float() for part, floats in parts], 1)


class Joined(nn.Module):
    """Sends the images at the start of a row through their encoders. The rest joins after them."""

    def __init__(self, shapes: Sequence[Shape], encoders: Sequence[nn.Module]) -> None:
        super().__init__()
        self._shapes, self.encoders = shapes, nn.ModuleList(encoders)

    def forward(self, rows: Tensor) -> Tensor:
        features, start = [], 0
        for shape, encoder in zip(self._shapes, self.encoders, strict=True):
            features.append(encoder(rows[:, start : start + math.prod(shape)].unflatten(1, shape)))
            start += math.prod(shape)
        return torch.cat([*features, rows[:, start:]], 1)


def _floats(part: Tensor) -> Tensor:
    aligned = part.flatten().clone()
    return aligned.view(torch.float32).view(len(part), -1)
