"""The same work, as each library spells it. Imports are local: each runs in its own process."""

import importlib
import sys
from pathlib import Path
from typing import Any

CARTPOLE = "gymnasium.envs.classic_control.cartpole:CartPoleEnv"
PENDULUM = "gymnasium.envs.classic_control.pendulum:PendulumEnv"
TAXI = "gymnasium.envs.toy_text.taxi:TaxiEnv"
MINATAR = "minatar.gym:BaseEnv"
ATARI = "ale_py.env:AtariEnv"
ENDLESS = 10_000_000

_PLAIN = (
    f"agent.lr_end=null eval.every=0 num_envs=1 train.updates=1 steps={ENDLESS} device=cpu "
    "network.layer_norm=false network.activation=relu agent.bound_values=false"
)
_PLAIN_DQN = (
    f"{_PLAIN} agent=dqn agent.lr=1e-4 agent.gamma=0.99 agent.n_step=1 agent.huber_delta=1 "
    "agent.double=false network.dueling=false agent.epsilon_start=0.05 agent.epsilon_end=0.05 "
    "agent.hold_zipf=null agent.cut_returns=false agent.munchausen=false agent.tau=1 "
    "agent.remove_luck=false agent.advantage_learning=false"
)
REFERENCE = (
    f"env=CartPole-v1 {_PLAIN_DQN} network.hidden=[64,64] agent.batch_size=64 train.every=1 "
    "agent.target_every=500 replay.capacity=100000 train.learning_starts=1000"
)
RAINBOW = (
    f"env=CartPole-v1 {_PLAIN} agent=rainbow network.hidden=[64,64] agent.batch_size=64 "
    "agent.remove_luck=false agent.gamma=0.995 agent.atoms=51 agent.n_step=3 train.every=1 "
    "train.learning_starts=100"
)
ACTOR_CRITIC = (
    f"env=Pendulum-v1 {_PLAIN} agent.lr=3e-4 agent.gamma=0.98 agent.tau=0.005 agent.n_step=1 "
    "train.every=1 train.learning_starts=100"
)
MINATAR_DQN = (
    f"env=MinAtar/Breakout-v0 {_PLAIN_DQN} network.conv=[[16,3,1]] network.hidden=[128] "
    "agent.batch_size=32 train.every=1 agent.target_every=500 train.learning_starts=100"
)
MASKED = (
    f"env=Taxi-v4 {_PLAIN_DQN} network.hidden=[64,64] agent.batch_size=64 train.every=1 "
    "train.learning_starts=100"
)
ATARI_DQN = (
    f"env=ALE/Pong-v5 {_PLAIN_DQN} network.hidden=[512] agent.batch_size=32 train.every=4 "
    "agent.target_every=2000 replay.capacity=10000 train.learning_starts=100"
)


def per_dqn(*overrides: str, checkout: Path | None = None) -> None:
    """Another `checkout` is given only the keys that it has."""
    words = " ".join(overrides).split()
    if checkout:
        sys.path.insert(0, str(checkout))
        for name in [name for name in sys.modules if name.partition(".")[0] == "per_dqn"]:
            del sys.modules[name]
        settings = (checkout / "per_dqn/config/settings.py").read_text()
        words = [word for word in words if word.partition("=")[0].split(".")[-1] in settings]
    from per_dqn.cli.train import main

    sys.argv = ["train.py", *words]
    main()


def sb3_dqn(width: int) -> None:
    _sb3_dqn("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [width, width]})


def sb3_atari(device: str) -> None:
    import ale_py  # noqa: F401
    import gymnasium as gym

    game = gym.make("ALE/Pong-v5", frameskip=1, obs_type="grayscale")
    env = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(game), 4)
    atari = {"batch_size": 32, "train_freq": 4, "buffer_size": 10_000, "learning_starts": 100}
    _sb3_dqn("CnnPolicy", env, **atari, target_update_interval=8000, device=device)


def sb3_minatar() -> None:
    import gymnasium as gym
    from minatar.gym import BaseEnv
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    class Convolution(BaseFeaturesExtractor):
        def __init__(self, space: gym.Space) -> None:
            super().__init__(space, 16 * 8 * 8)
            self.layers = nn.Sequential(nn.Conv2d(4, 16, 3), nn.ReLU(), nn.Flatten())

        def forward(self, obs: Any) -> Any:
            return self.layers(obs.permute(0, 3, 1, 2))

    network = {"features_extractor_class": Convolution, "net_arch": [128]}
    _sb3_dqn(
        "MlpPolicy", BaseEnv("breakout"), batch_size=32, learning_starts=100, policy_kwargs=network
    )


def sb3_zoo_cartpole() -> None:
    """The RL Zoo's tuned settings."""
    _sb3_dqn(
        "MlpPolicy",
        "CartPole-v1",
        steps=50_000,
        learning_rate=2.3e-3,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_initial_eps=1.0,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
    )


def actor_critic(library: str, agent: str, width: int, batch_size: int) -> None:
    """SBX spells it as Stable-Baselines3 does."""
    import numpy as np
    from stable_baselines3.common.noise import NormalActionNoise

    options: dict[str, Any] = {"policy_kwargs": {"net_arch": [width, width]}, "device": "cpu"}
    if agent == "td3":
        options["action_noise"] = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    model = getattr(importlib.import_module(library), agent.upper())(
        "MlpPolicy", "Pendulum-v1", 3e-4, batch_size=batch_size, gamma=0.98, **options
    )
    model.learn(ENDLESS)


def tianshou_per() -> None:
    import gymnasium as gym
    from tianshou.algorithm import DQN
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, PrioritizedVectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import Net
    from tianshou.utils.torch_utils import policy_within_training_step

    envs = DummyVectorEnv([lambda: gym.make("CartPole-v1")])
    network = Net(state_shape=(4,), action_shape=2, hidden_sizes=[64, 64])
    actions: Any = gym.spaces.Discrete(2)
    policy = DiscreteQLearningPolicy(model=network, action_space=actions, eps_training=0.05)
    algorithm = DQN(
        policy=policy,
        optim=AdamOptimizerFactory(lr=1e-4),
        target_update_freq=500,
        is_double=False,
        huber_loss_delta=1.0,
    )
    buffer = PrioritizedVectorReplayBuffer(100_000, 1, alpha=0.6, beta=0.4)
    collector: Any = Collector(algorithm, envs, buffer, exploration_noise=True)
    collector.reset()
    with policy_within_training_step(policy):
        collector.collect(n_step=1000)
        for _ in range(ENDLESS):
            collector.collect(n_step=1)
            algorithm.update(buffer, 64)


def _sb3_dqn(policy: str, env: Any, steps: int = ENDLESS, **changes: Any) -> None:
    from stable_baselines3 import DQN

    reference: dict[str, Any] = {
        "learning_rate": 1e-4,
        "batch_size": 64,
        "buffer_size": 100_000,
        "learning_starts": 1000,
        "train_freq": 1,
        "target_update_interval": 500,
        "exploration_initial_eps": 0.05,
        "exploration_final_eps": 0.05,
        "device": "cpu",
    }
    DQN(policy, env, **reference | changes).learn(steps)
