"""The equations, as pure functions of tensors."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def td_losses(values: Tensor, targets: Tensor, loss: str, delta: float | Tensor) -> Tensor:
    """One loss per sample."""
    if loss == "mse":
        return functional.mse_loss(values, targets, reduction="none")
    if isinstance(delta, Tensor):
        return td_losses(values / delta, targets / delta, loss, 1.0) * delta**2
    return functional.huber_loss(values, targets, reduction="none", delta=delta)


def weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    """The importance-weighted loss. A dot product refuses shapes that would broadcast."""
    return torch.dot(losses, weights) / len(weights)


def reducible_loss(online_losses: Tensor, target_losses: Tensor) -> Tensor:
    """ReLo: what the target network gets wrong as well is likely noise, and does not count."""
    return (online_losses - target_losses).clamp(min=0)


def margin_losses(values: Tensor, action: Tensor, legal: Tensor | None, margin: float) -> Tensor:
    """DQfD: by how much each row's action fails to lead every other legal one by `margin`."""
    taken = action.unsqueeze(1)
    shortfalls = values + margin - values.gather(1, taken)
    shortfalls = shortfalls if legal is None else torch.where(legal, shortfalls, 0.0)
    return shortfalls.scatter(1, taken, 0.0).max(1).values


def project(returns: Tensor, probabilities: Tensor, v_min: float, v_max: float) -> Tensor:
    """Share each return's probability between its two nearest atoms. Both are [batch, atoms]."""
    last = returns.shape[1] - 1
    position = ((returns - v_min) * (last / (v_max - v_min))).clamp(0, last)
    lower = position.floor().clamp(max=last - 1)
    upper_share = probabilities * (position - lower)
    index = lower.int().clamp(0, last - 1).long()  # A NaN must reach the loss, and not the index.
    projected = torch.zeros_like(probabilities).scatter_add_(1, index, probabilities - upper_share)
    return projected.scatter_add_(1, index + 1, upper_share)


def kl_divergence(targets: Tensor, logits: Tensor) -> Tensor:
    """KL(targets || softmax(logits)) per sample. Unlike cross-entropy, it is 0 at a perfect fit."""
    return functional.kl_div(logits.log_softmax(1), targets, reduction="none").sum(1)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(mean + std * noise), and its log density."""
    raw = torch.addcmul(mean, log_std.exp(), noise)
    # The slope of tanh is 4 / (e^raw + e^-raw)^2. In logs it stays finite where tanh saturates.
    log_density = torch.add(-log_std, torch.logaddexp(raw, -raw), alpha=2)
    log_density = log_density.addcmul(noise, noise, value=-0.5)
    return raw.tanh(), log_density.sum(1) - raw.shape[1] * math.log(4 * math.sqrt(2 * math.pi))
