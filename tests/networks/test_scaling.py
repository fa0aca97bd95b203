import numpy as np
import pytest
import torch

from per_dqn.networks.scaling import Scaling


def scaling(value=(0, 1, 0), gamma=0.5):
    found = Scaling(np.array([True, False]), observations=True, values=True, gamma=gamma)
    found.value.copy_(torch.tensor(value))
    return found


def test_a_measurement_is_centred_scaled_and_cut_off_and_a_flag_passes():
    fitted = scaling()
    assert fitted.observations(torch.tensor([[290.0, 9]])).tolist() == [[0, 9]]
    fitted.centre[0], fitted.gain[0] = 290, 0.5
    obs = torch.tensor([[294.0, 9], [0, 0]])
    assert fitted.observations(obs).tolist() == [[2, 9], [-5, 0]]


def test_scaled_rewards_add_up_to_the_scaled_return():
    """Rewards 4, 8 and 16 at gamma 0.5 return 12, which is (12 - 10) * 3 = 6."""
    fitted, discounts = scaling((10, 3, 0)), torch.tensor([0.5, 0.5, 0])
    rewards = fitted.rewards(torch.tensor([4.0, 8, 16]), discounts, torch.ones(3))
    value = rewards @ torch.tensor([1, 0.5, 0.25])
    assert value.item() == pytest.approx(6)
    assert fitted.in_users_units(value.view(1, 1)).item() == pytest.approx(12)
