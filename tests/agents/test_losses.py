"""Values worked by hand."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions, tensor

from per_dqn.agents import losses
from per_dqn.networks.layers import Dueling, NoisyLinear


def test_the_loss_is_weighted_per_sample():
    assert losses.weighted_mean(tensor([1.0, 4.0]), tensor([1.0, 0.25])) == 1.0
    with pytest.raises(RuntimeError):
        losses.weighted_mean(tensor([[1.0], [4.0]]), tensor([1.0, 0.25]))


@pytest.mark.parametrize(
    ("loss", "delta", "expected"),
    [("huber", 1.0, [0.125, 2.5]), ("huber", 0.25, [0.09375, 0.71875]), ("mse", 1.0, [0.25, 9.0])],
)
def test_td_losses(loss, delta, expected):
    assert losses.td_losses(tensor([0.5, -3.0]), torch.zeros(2), loss, delta).tolist() == expected


def test_reducible_loss_ignores_what_the_target_gets_wrong_too():
    assert losses.reducible_loss(tensor([3.0, 1.0]), tensor([1.0, 2.0])).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([-1.0, 0.0, 1.0], [0.5, 0.25, 0.25]),  # Each exactly on an atom.
        ([0.0, 0.0, 0.0], [0.0, 1.0, 0.0]),
        ([-9.0, -1.5, 7.0], [0.75, 0.0, 0.25]),  # Past both ends.
        ([-0.5, 0.25, 1.0], [0.25, 0.4375, 0.3125]),
    ],
)
def test_projection(returns, expected):
    assert losses.project(tensor([returns]), tensor([[0.5, 0.25, 0.25]]), -1, 1).tolist() == [
        expected
    ]


@given(st.lists(st.floats(-20, 20), min_size=2, max_size=60))
def test_projection_keeps_the_mass_and_the_clipped_mean(values):
    returns = tensor([values])
    projected = losses.project(returns, torch.full_like(returns, 1 / len(values)), -3, 7)[0]
    assert projected.min() >= 0
    assert projected.sum() == pytest.approx(1, abs=1e-5)
    mean = projected @ torch.linspace(-3, 7, len(values))
    assert mean.item() == pytest.approx(returns.clamp(-3, 7).mean().item(), abs=1e-4)


def test_kl_is_zero_at_a_perfect_fit():
    found = losses.kl_divergence(tensor([[0.5, 0.5], [1.0, 0.0]]), torch.zeros(2, 2))
    assert found.tolist() == pytest.approx([0, math.log(2)], abs=1e-7)


def test_squashed_gaussian_matches_torch_distributions_and_survives_saturation():
    mean, log_std, noise = tensor([[0.3, -1.0]]), tensor([[-0.5, 0.2]]), tensor([[1.0, 0.4]])
    action, log_density = losses.squashed_gaussian(mean, log_std, noise)
    gaussian = distributions.Normal(mean, log_std.exp())
    squashed = distributions.TransformedDistribution(gaussian, distributions.TanhTransform())
    torch.testing.assert_close(log_density, squashed.log_prob(action).sum(1))
    assert losses.squashed_gaussian(mean + 50, log_std, noise)[1].isfinite().all()


def test_the_dueling_head_centres_the_advantages():
    head = Dueling(lambda x: tensor([[10.0]]), lambda x: tensor([[1.0, 2.0, 6.0]]))
    assert head(None).tolist() == [[8, 9, 13]]


def test_a_noisy_layer_equals_the_papers_noisy_weights():
    layer, x = NoisyLinear(3, 2, std=0.5), torch.rand(4, 3)
    torch.manual_seed(0)
    found = layer(x)
    torch.manual_seed(0)
    raw = torch.randn(5)
    out, into = (raw.sign() * raw.abs().sqrt()).split([2, 3])
    weight = layer.weight + layer.weight_std * torch.outer(out, into)
    torch.testing.assert_close(found, x @ weight.T + layer.bias + layer.bias_std * out)
