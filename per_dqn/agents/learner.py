"""What every agent's learner shares."""

import abc
import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from per_dqn.agents.adam import Adam
from per_dqn.agents.transfer import Tensors, upload
from per_dqn.config import AgentSettings
from per_dqn.errors import NonFiniteError
from per_dqn.networks.greedy import Greedy
from per_dqn.networks.layers import set_noise
from per_dqn.replay import Batch

Module = TypeVar("Module", bound=nn.Module)


class Follower:
    """Moves a target's parameters by tau. Buffers, such as batch statistics, are copied."""

    def __init__(self, target: nn.Module, online: nn.Module, tau: float) -> None:
        # Walking the modules anew would cost more than a small network's soft update.
        self._target: list[Tensor] = list(target.parameters())
        self._online: list[Tensor] = list(online.parameters())
        self._with_buffers = [(target, online)] if list(online.buffers()) else []
        self._tau = tau

    @torch.no_grad()
    def follow(self) -> None:
        if self._tau == 1.0:
            torch._foreach_copy_(self._target, self._online)
        else:
            torch._foreach_lerp_(self._target, self._online, self._tau)
        for target, online in self._with_buffers:
            for old, new in zip(target.buffers(), online.buffers(), strict=True):
                old.copy_(new)


class Learner(abc.ABC):
    """Owns the networks, their optimisers and the target updates.

    Networks rest in evaluation mode, and are in training mode only while an update runs.
    """

    backend = "torch"

    def __init__(
        self, policy: Greedy, settings: AgentSettings, device: torch.device, bfloat16: bool = False
    ) -> None:
        self.policy, self.device = policy, device
        self.networks = nn.ModuleDict()
        self.optimizers: dict[str, Adam] = {}
        self.updates = 0
        self.loss = self.mean_value = math.nan  # Of the last update.
        self._shared, self._bfloat16 = settings, bfloat16
        self._mode_matters: list[nn.Module] = []
        self._followers: dict[str, Follower] = {}
        self._train("policy", policy)

    def update(self, batch: Batch, lr: float) -> np.ndarray:
        """Learn from a batch, and return its absolute, unweighted errors."""
        self.updates += 1
        self._set_training(True)
        errors, loss, values = self.step(upload(batch, self.device), lr)
        self._set_training(False)
        with torch.no_grad():
            report = torch.cat([errors, torch.stack([loss, values.mean()])])
        numbers = report.cpu().numpy()  # The update's only wait for the device.
        self._note(*numbers[-2:].tolist())
        return numbers[:-2]

    @abc.abstractmethod
    def step(self, batch: Tensors, lr: float) -> tuple[Tensor, Tensor, Tensor]:
        """The errors, the loss and the values. Nothing here may wait for the device."""

    def act(self, observations: Sequence[np.ndarray]) -> list[Any]:
        """The best action for each observation."""
        with torch.inference_mode():
            actions = self.policy(self._stack(observations)).cpu().numpy()
        return actions.tolist() if actions.ndim == 1 else list(actions)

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

    def check_finite(self) -> None:
        if not all(weights.isfinite().all() for weights in self.networks.parameters()):
            raise NonFiniteError("the weights are non-finite; try a lower agent.lr")

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "networks": self.networks.state_dict(),
            "optimizers": {name: adam.state_dict() for name, adam in self.optimizers.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        load_weights(self.networks, state["networks"])
        for name, adam in self.optimizers.items():
            adam.load_state_dict(state["optimizers"][name])

    def _train(self, name: str, network: Module) -> Module:
        self.networks[name] = network.to(self.device).eval()
        shared = self._shared
        self.optimizers[name] = Adam(network.parameters(), shared.adam_eps, shared.max_grad_norm)
        self._mode_matters += [module for module in network.modules() if _has_modes(module)]
        return network

    def _target_of(self, name: str, network: Module) -> Module:
        target = copy.deepcopy(network).requires_grad_(False)
        self.networks[f"target_{name}"] = target
        self._followers[name] = Follower(target, network, self._shared.tau)
        return target

    def _run(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        """A forward pass in the chosen precision. Losses are always computed in float32."""
        if not self._bfloat16:
            return network(*inputs)
        with torch.autocast(self.device.type, torch.bfloat16):
            return network(*inputs).float()

    def _stack(self, observations: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.array(observations)).to(self.device)

    def _note(self, loss: float, mean_value: float) -> None:
        if not math.isfinite(loss):
            raise NonFiniteError(
                f"the loss is non-finite ({loss}); try a lower agent.lr, or smaller rewards"
            )
        self.loss, self.mean_value = loss, mean_value

    def _set_training(self, training: bool) -> None:
        for module in self._mode_matters:
            module.training = training


def load_weights(network: nn.Module, weights: dict[str, Any]) -> None:
    network.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})


def _has_modes(module: nn.Module) -> bool:
    """Switching modes costs time, so skip the modules that are known to ignore them."""
    plain = (nn.Sequential, nn.ModuleList, nn.Linear, nn.Conv2d, nn.ReLU, nn.Flatten, nn.Identity)
    return type(module) not in plain and not type(module).__module__.startswith("per_dqn.")
