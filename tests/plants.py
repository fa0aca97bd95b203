"""Small tasks on which a policy or a rule is already at work."""

import gymnasium as gym
import numpy as np

from per_dqn.envs.datasets import Recording, unused_folder


class Stock(gym.Env):
    """A shop orders 0 to 4 units a day, at a price that wanders. It pays to buy when it is low."""

    observation_space = gym.spaces.Box(0, np.inf, (2,))
    action_space = gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.price = 3, 2.0
        return np.float32([self.stock, self.price]), {}

    def step(self, action):
        self.stock = min(self.stock + int(action), 20)
        sold = min(self.np_random.poisson(1.5), self.stock)
        self.stock -= sold
        reward = 4 * sold - self.price * int(action) - 0.05 * self.stock
        self.price = float(np.clip(1 + self.price / 2 + self.np_random.normal(0, 0.8), 0.2, 4))
        return np.float32([self.stock, self.price]), reward, False, False, {}


def top_up(obs):
    """A mediocre rule for `Stock`: it ignores the price."""
    return int(np.clip(3 - obs[0], 0, 4))


class Safe(gym.Env):
    """Pays 1 for 20 right choices in a row, which random play makes once in a million tries."""

    observation_space = gym.spaces.Discrete(21)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        right = action == combination(self.place)
        self.place += int(right)
        return self.place, float(self.place == 20), not right or self.place == 20, False, {}


def combination(obs):
    return 0b1011_0010_1110_0101_0011 >> int(obs) & 1


class Tank(gym.Env):
    """A pump keeps a level near 50. The second sensor is silent unless `hums`."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, continuous=False, hums=False, unit=1.0, spread=30.0):
        self.action_space = gym.spaces.Box(0, 2, (1,)) if continuous else gym.spaces.Discrete(3)
        self.hums, self.unit, self.spread = hums, unit, spread

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = 50 + self.spread * self.np_random.uniform(-1, 1)
        return self._obs(), {}

    def step(self, action):
        self.level += self.spread / 10 * (np.sum(action) - 1 + self.np_random.normal(0, 0.3))
        return self._obs(), -abs(self.level - 50), False, False, {}

    def _obs(self):
        return np.float32([self.unit * self.level, self.hums * self.np_random.normal()])


gym.register("Stock-v0", Stock, max_episode_steps=50)
gym.register("Safe-v0", Safe)
gym.register("Tank-v0", Tank, max_episode_steps=25)


def record(env_id, rule, name, episodes=20):
    env = Recording(gym.make(env_id), name, unused_folder(name))
    mean_return(env, rule, episodes, first_seed=0)
    env.save()
    return name


def mean_return(env, act, episodes=100, first_seed=10_000):
    total = 0.0
    for seed in range(first_seed, first_seed + episodes):
        (obs, _), over = env.reset(seed=seed), [False]
        while not any(over):
            obs, reward, *over, _ = env.step(act(obs))
            total += reward
    return total / episodes
