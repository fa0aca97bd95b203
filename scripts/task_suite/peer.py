"""Stable-Baselines3 at its defaults, under `VecNormalize`."""

from stable_baselines3 import DQN, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from task_suite import TASKS, make
from task_suite.scoring import Act


def train_peer(name: str, seed: int, units: int | None) -> Act:
    task, env = TASKS[name], VecNormalize(DummyVecEnv([lambda: make(name, units)]))
    agent = SAC if task.continuous else DQN
    model = agent("MlpPolicy", env, seed=seed, device="cpu").learn(task.steps)
    return lambda obs: model.predict(env.normalize_obs(obs), deterministic=True)[0]
