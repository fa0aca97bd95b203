"""What every agent shares."""

import abc
import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from per_dqn.agents import architecture
from per_dqn.agents.adam import Adam
from per_dqn.agents.exploration import Explorer, Masks
from per_dqn.agents.follower import Follower
from per_dqn.agents.heads import Categorical, Head
from per_dqn.agents.transfer import Tensors, upload
from per_dqn.config import Settings, targets
from per_dqn.config.settings import AgentSettings
from per_dqn.envs.task import Task
from per_dqn.errors import NonFiniteError, SettingsError
from per_dqn.networks import Network
from per_dqn.networks.greedy import Greedy, GreedyActor, GreedyQ
from per_dqn.networks.layers import Critic, Dueling, NoisyLinear, ToFloat, set_noise
from per_dqn.replay import Batch

Module = TypeVar("Module", bound=nn.Module)

# Switching modes costs time, so these exact classes, which ignore them, are left alone.
_WITHOUT_MODES = {
    *(nn.Sequential, nn.ModuleList, nn.Linear, nn.Conv2d, nn.ReLU, nn.Flatten, nn.Identity),
    *(Network, GreedyQ, GreedyActor, Head, Categorical, Critic, Dueling, NoisyLinear, ToFloat),
}


class Twin(Protocol):
    """Compiled code that does a learner's work in its place, on the learner's own tensors."""

    def update(self, batch: Batch, lr: float) -> np.ndarray: ...
    def act(self, observations: Sequence[np.ndarray], masks: Masks) -> list[Any]: ...
    def explore(self, observations: Sequence[np.ndarray]) -> list[np.ndarray]: ...


class Learner(abc.ABC):
    """An agent: it builds its networks and its explorer, and owns optimisers and target updates.

    Networks rest in evaluation mode, and are in training mode only while an update runs.
    """

    kind: ClassVar[str | None] = None  # The `agent.kind` whose settings it needs; None: any.

    def __init__(self, settings: Settings, task: Task, device: torch.device) -> None:
        self.settings: AgentSettings = settings.agent
        self.task, self.device = task, device
        self.networks = nn.ModuleDict()
        self.optimizers: dict[str, Adam] = {}
        self.scaling = architecture.scaling(settings, task).to(device)
        self.twin: Twin | None = None
        self.updates = 0
        self.loss = self.mean_value = math.nan  # Of the last update.
        self._unpack = architecture.unpacker(task.observations)
        self._bfloat16 = settings.train.precision == "bfloat16"
        self._mode_matters: list[nn.Module] = []
        self._followers: dict[str, Follower] = {}
        self.policy = self._train("policy", self.build_policy(settings, task))

    @classmethod
    @abc.abstractmethod
    def build_policy(cls, settings: Settings, task: Task) -> Greedy:
        """The part that acts. `load_policy` builds it alone."""

    @abc.abstractmethod
    def build_explorer(
        self, settings: Settings, seed: Any, epsilon: Callable[[int], float] | None = None
    ) -> Explorer:
        """How it acts while it collects. Ape-X gives each actor an `epsilon` of its own."""

    @abc.abstractmethod
    def step(self, batch: Tensors, lr: float) -> tuple[Tensor, Tensor, Tensor]:
        """Make one update. Return the errors, the loss and the values, and never wait for them."""

    def update(self, batch: Batch, lr: float) -> np.ndarray:
        """Learn from a batch, and return its absolute, unweighted errors."""
        if self.twin:
            return self.twin.update(batch, lr)
        self.updates += 1
        self._set_training(True)
        errors, loss, values = self.step(self.prepare(batch), lr)
        self._set_training(False)
        with torch.no_grad():
            report = torch.cat([errors, torch.stack([loss, values.mean()])])
        numbers = report.cpu().numpy()  # The update's only wait for the device.
        self.note(*numbers[-2:].tolist())
        return numbers[:-2]

    def prepare(self, batch: Batch) -> Tensors:
        """The batch on the device, in the units that the networks learn in."""
        raw = upload(batch, self.device)
        reward = raw.reward
        if self.scaling.scales_values:
            reward = self.scaling.rewards(reward, raw.discount, raw.span)
        obs, next_obs = self._inputs(raw.obs), self._inputs(raw.next_obs)
        return raw._replace(obs=obs, reward=reward, next_obs=next_obs)

    def act(self, observations: Sequence[np.ndarray], masks: Masks = None) -> list[Any]:
        """The best legal action for each observation."""
        if self.twin:
            return self.twin.act(observations, masks)
        legal = () if masks is None else (torch.from_numpy(np.array(masks)).to(self.device),)
        with torch.inference_mode():
            actions = self.policy(self.inputs(observations), *legal).cpu().numpy()
        return actions.tolist() if actions.ndim == 1 else list(actions)

    def inputs(self, observations: Sequence[np.ndarray]) -> Tensor:
        """Stored observations as the networks take them."""
        return self._inputs(torch.from_numpy(np.array(observations)).to(self.device))

    @property
    def backend(self) -> str:
        return "fused" if self.twin else "torch"

    def compile(self) -> None:
        """Send the update's forward and backward passes through `torch.compile`."""
        self._run = torch.compile(self._run, dynamic=False)  # type: ignore[method-assign]

    @contextlib.contextmanager
    def without_noise(self) -> Iterator[None]:
        set_noise(self.policy, False)
        try:
            yield
        finally:
            set_noise(self.policy, True)

    def note(self, loss: float, mean_value: float) -> None:
        if not math.isfinite(loss):
            raise NonFiniteError(
                f"the loss is non-finite ({loss}); try a lower agent.lr, or smaller rewards"
            )
        self.loss, self.mean_value = loss, mean_value

    def check_finite(self) -> None:
        if not all(weights.isfinite().all() for weights in self.networks.parameters()):
            raise NonFiniteError("the weights are non-finite; try a lower agent.lr")

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "networks": self.networks.state_dict(),
            "scaling": self.scaling.state_dict(),
            "optimizers": {name: adam.state_dict() for name, adam in self.optimizers.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        self.load_networks(state)
        for name, adam in self.optimizers.items():
            adam.load_state_dict(state["optimizers"][name])

    def load_networks(self, state: dict[str, Any]) -> None:
        load_weights(self.networks, state["networks"])
        load_weights(self.scaling, state.get("scaling", {}))

    def _train(self, name: str, network: Module) -> Module:
        self.networks[name] = network.to(self.device).eval()
        shared = self.settings
        self.optimizers[name] = Adam(network.parameters(), shared.adam_eps, shared.max_grad_norm)
        self._mode_matters += [
            part for part in network.modules() if type(part) not in _WITHOUT_MODES
        ]
        return network

    def _target_of(self, name: str, network: Module) -> Module:
        target = copy.deepcopy(network).requires_grad_(False)
        self.networks[f"target_{name}"] = target
        self._followers[name] = Follower(target, network, self.settings.tau)
        return target

    def _run(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        """A forward pass in the chosen precision. Losses are always computed in float32."""
        if not self._bfloat16:
            return network(*inputs)
        with torch.autocast(self.device.type, torch.bfloat16):
            return network(*inputs).float()

    def _inputs(self, obs: Tensor) -> Tensor:
        return self.scaling.observations(self._unpack(obs) if self._unpack else obs)

    def _set_training(self, training: bool) -> None:
        for module in self._mode_matters:
            module.training = training


def load_weights(network: nn.Module, weights: dict[str, Any]) -> None:
    own = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    stored = {name: tuple(value.shape) for name, value in weights.items()}
    differing = [name for name in own | stored if own.get(name) != stored.get(name)]
    if differing:
        name = next((name for name in differing if name in own and name in stored), differing[0])
        raise SettingsError(
            f"the stored weights do not fit this network: {name} is {stored.get(name, 'absent')} "
            f"there and {own.get(name, 'absent')} here"
        )
    network.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})


def agent_class(settings: Settings) -> type[Learner]:
    agent = settings.agent
    found = targets.locate("agent._target_", agent.target, Learner)
    if found.kind not in (None, agent.kind):
        raise SettingsError(f"agent._target_={agent.target} needs agent={found.kind}")
    return found
