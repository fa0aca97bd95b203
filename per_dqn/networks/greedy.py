"""A network's best action for each scaled observation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Advantage learning lowers a value by this share of its gap to the best, so that a small gap grows
# fourfold. A gap counts up to the second number, in learned units: a wide one needs no help.
_WIDENING, _WIDEST = 0.75, 10.0


def best_legal(values: Tensor, mask: Tensor | None) -> Tensor:
    """Each row's best action. Where none is legal, as in a terminal state, it is the first."""
    return (values if mask is None else values.masked_fill(~mask, -math.inf)).argmax(1)


class Branches(nn.Module):
    """For an action of several parts: values and masks have a column for each choice of each part.

    An action is a column for each part, and its value is the mean of those columns' values
    (Seyde et al., 2023). So the best action is the best choice in each part.
    """

    firsts: Tensor  # Each part's first column.
    sources: Tensor  # The column in each place of the parts' rows, or `size` for padding.
    places: Tensor  # The place of each column.

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__()
        self.parts, self._widest, self._is_even = len(counts), max(counts), len(set(counts)) == 1
        widths, choices = torch.tensor(counts), torch.arange(self._widest)
        firsts, is_real = widths.cumsum(0) - widths, choices < widths.unsqueeze(1)
        sources = torch.where(is_real, firsts.unsqueeze(1) + choices, sum(counts))
        self.register_buffer("firsts", firsts, persistent=False)
        self.register_buffer("sources", sources.flatten(), persistent=False)
        self.register_buffer("places", is_real.flatten().nonzero()[:, 0], persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        """A network's last layer. An action's value comes to V, less what each part gives up.

        V is the outputs' mean, which in a dueling network is its value stream. A part gives up the
        gap to its best output, so the greedy action's value is V alone, and a change in V can't be
        credited to the choices that happen to be made most. Without the factor, each output would
        have to move `parts` times as far as the value that it stands for.
        """
        rows = self.apart(outputs)
        gaps = self.joined(rows - rows.amax(1, keepdim=True))
        return outputs.mean(1, keepdim=True) + self.parts * gaps

    def apart(self, columns: Tensor) -> Tensor:
        """Values or a mask as [batch * parts, choices]. A narrow part is padded as illegal."""
        if not self._is_even:
            padding = False if columns.dtype == torch.bool else -math.inf
            columns = torch.cat([columns, torch.full_like(columns[:, :1], padding)], 1)
            columns = columns.index_select(1, self.sources)
        return columns.reshape(-1, self._widest)

    def joined(self, rows: Tensor) -> Tensor:
        """Undoes `apart`."""
        columns = rows.reshape(-1, len(self.sources))
        return columns if self._is_even else columns.index_select(1, self.places)

    def best(self, values: Tensor, mask: Tensor | None) -> Tensor:
        choices = best_legal(self.apart(values), None if mask is None else self.apart(mask))
        return choices.view(-1, self.parts) + self.firsts


def widening(values: Tensor, mask: Tensor | None, branches: Branches | None) -> Tensor:
    """By how much advantage learning lowers each value. Adding it back gives the task's own."""
    if branches:
        legal = None if mask is None else branches.apart(mask)
        shares = branches.apart(values / branches.parts)
        return branches.parts * branches.joined(widening(shares, legal, None))
    best = (values if mask is None else values.masked_fill(~mask, -math.inf)).amax(1, keepdim=True)
    return _WIDENING * (best - values).clamp(0.0, _WIDEST)


class GreedyQ(nn.Module):
    """`head` turns the network's outputs into values, as [batch, actions], and picks the best."""

    def __init__(self, network: nn.Module, head: Any) -> None:
        super().__init__()
        self.network, self.head = network, head
        # Kept beside the weights, so that a stored policy says what its logits stand for.
        self.register_buffer("support", getattr(head, "support", None))

    def forward(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.head.best(self.values(obs), mask)

    def values(self, obs: Tensor) -> Tensor:
        return self.head(self.network(obs))


class GreedyActor(nn.Module):
    """The first `size` outputs are the action before squashing. SAC's log std follows them."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__()
        self.network, self.size = network, size

    def forward(self, obs: Tensor) -> Tensor:
        return torch.tanh(self.network(obs)[:, : self.size])


Greedy = GreedyQ | GreedyActor
