import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["BitFlipping-v0", "PointRoom-v0"])
def test_gymnasiums_checker_has_no_complaint(name):
    check_env(gym.make(f"per_dqn.envs.examples:{name}").unwrapped, skip_render_check=True)
