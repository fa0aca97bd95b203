"""Typed, validated settings. Defaults live in configs/; the descriptions here are the help."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StrictBool,
    ValidationError,
    model_validator,
)

from per_dqn.errors import SettingsError

BUILT_IN_NETWORK = "per_dqn.networks.Network"


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


_Number = BeforeValidator(_not_a_switch)
Whole = Annotated[int, Field(ge=0, lt=2**63), _Number]
Count = Annotated[int, Field(ge=1, lt=2**63), _Number]
Real = Annotated[float, Field(gt=-1e30, lt=1e30), _Number]  # Safe as a float32.
Few = Annotated[int, Field(ge=1, lt=100_000), _Number]
Share = Annotated[float, Field(ge=0, le=1), _Number]
Positive = Annotated[float, Field(gt=0, lt=1e30), _Number]
NonNegative = Annotated[float, Field(ge=0, lt=1e30), _Number]


def _about(description: str, **constraints: Any) -> Any:
    return Field(description=description, **constraints)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class AgentSettings(Section):
    name: str
    lr: NonNegative = _about("Adam's learning rate")
    lr_end: NonNegative | None = _about("the learning rate at the end, reached linearly; null: lr")
    adam_eps: Positive = _about("Adam's epsilon")
    gamma: Share = _about("discount factor")
    batch_size: Count = _about("transitions in one update")
    n_step: Count = _about("rewards summed before bootstrapping")
    loss: Literal["huber", "mse"] = _about("huber or mse")
    huber_delta: Positive = _about("where the Huber loss turns linear")
    max_grad_norm: Positive | None = _about("clip the gradient's norm; null: off")
    target_every: Count = _about("updates between target updates")
    tau: Annotated[Positive, Field(le=1)] = _about("how far the target moves; 1 is a hard copy")
    priority: Literal["error", "reducible"] = _about(
        "error, or reducible loss (set by replay=relo)"
    )


class DQNSettings(AgentSettings):
    kind: Literal["dqn"]
    double: StrictBool = _about("double Q-learning")
    epsilon_start: Share = _about("share of random actions at the start")
    epsilon_end: Share = _about("share of random actions once epsilon has fallen")
    epsilon_fraction: Share = _about("share of the run over which epsilon falls")
    hold_zipf: Annotated[Real, Field(gt=1)] | None = _about(
        "hold each random action for a Zipf(this) number of steps; null: one step"
    )
    noisy: StrictBool = _about("explore with noisy layers")
    noise_std: Positive = _about("the noisy layers' first scale")
    categorical: StrictBool = _about("learn a distribution of returns (C51)")
    atoms: Annotated[Few, Field(ge=2)] = _about("values in that distribution")
    v_min: Real = _about("its lowest value")
    v_max: Real = _about("its highest value")

    @model_validator(mode="after")
    def _ordered_range(self) -> "DQNSettings":
        if self.v_min >= self.v_max:
            raise ValueError(f"v_min ({self.v_min}) must be below v_max ({self.v_max})")
        return self


class TD3Settings(AgentSettings):
    kind: Literal["td3"]
    critics: Few = _about("critics, of which the lowest makes the target")
    policy_delay: Count = _about("critic updates per actor and target update")
    target_noise: NonNegative = _about("noise on the target's action, for actions in [-1, 1]")
    target_noise_clip: NonNegative = _about("the bound on that noise")
    exploration_noise: NonNegative = _about("noise on the actions taken")


class SACSettings(AgentSettings):
    kind: Literal["sac"]
    critics: Few = _about("critics, of which the lowest makes the target")
    temperature: Positive = _about("the entropy temperature's first value; it is then learned")
    target_entropy: Real | None = _about("null: minus the number of action dimensions")


class Pluggable(Section):
    """A section that names a class. Further keys go to that class, which must accept them."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)
    __pydantic_extra__: dict[str, JsonValue]

    target: str = Field(alias="_target_")


class NetworkSettings(Pluggable):
    target: str = _about("an nn.Module class, called as (input_shape, outputs)", alias="_target_")
    hidden: list[Count] = _about("widths of the hidden layers, such as [64,64]")
    dueling: StrictBool = _about("separate value and advantage streams")
    conv: list[tuple[Count, Count, Count]] | None = _about(
        "for images: [[channels,kernel,stride],...]; null: chosen by the image's size"
    )


class ReplaySettings(Pluggable):
    name: str
    target: str = _about("the priority scheme's class", alias="_target_")
    capacity: Count = _about("transitions kept")
    uniform_mix: Share = _about("share of draws that are uniform")
    update_every: Count = _about("write priorities back in one batch every this many updates")
    # A scheme has only those of these that its config sets.
    eps: NonNegative = _about("added to each priority (proportional, rank)", default=0.0)
    clip: Positive | None = _about("cap on the absolute error (proportional)", default=None)
    kappa: Positive = _about("lowest priority, and Huber threshold (lap)", default=1.0)


class PreprocessSettings(Section):
    scale_by_bounds: StrictBool = _about("map each bounded observation to [-1, 1]")
    frame_stack: Few = _about("observations stacked into one")
    clip_rewards: StrictBool = _about("clip rewards to [-1, 1], for learning only")


class AtariSettings(Section):
    sticky_actions: Share | None = _about("chance of repeating an action; null: the id's own")
    noop_max: Whole = _about("most no-ops at the start of a game")
    frame_skip: Count = _about("emulator frames per step")
    life_loss_terminal: StrictBool = _about("a lost life ends the return, for learning only")


class TrainSettings(Section):
    learning_starts: Whole = _about("steps before the first update")
    every: Count = _about("steps between rounds of updates")
    updates: Count = _about("updates in each round")
    horizon: Count | None = _about("steps over which the schedules run; null: steps")
    precision: Literal["float32", "bfloat16"] = _about("float32, or bfloat16 for images")
    compile: StrictBool = _about("pass the networks through torch.compile")


class EvalSettings(Section):
    every: Whole = _about("steps between evaluations; 0: only at the end")
    episodes: Few = _about("greedy episodes in each")
    max_steps: Count | None = _about("cut episodes here; null: the time limit, or else 27,000")


class LogSettings(Section):
    every: Count = _about("steps between points on the curves")


class CheckpointSettings(Section):
    every: Whole | None = _about(
        "steps between checkpoints; 0: only at the end; null: steps/5, within 10,000 to 250,000"
    )


class ApexSettings(Section):
    send_every: Few = _about("transitions in one message from an actor")
    refresh_every: Count = _about("an actor's steps between fresh weights")
    timeout: Positive = _about("seconds of silence after which a peer counts as dead")


class Settings(Section):
    env: str = _about("any Gymnasium id, or module:Id")
    env_kwargs: dict[str, JsonValue] = _about("passed to the environment: +env_kwargs.NAME=VALUE")
    num_envs: Few = _about("environments to collect from")
    seed: Whole = _about("the same seed gives the same run on a CPU")
    steps: Count = _about("environment steps in all; 1e5 and 100_000 both work")
    alpha: Share = _about("how strongly priorities count: 0 is uniform")
    beta: Share = _about("how much of the sampling bias the weights undo, at the start")
    beta_end: Share = _about("the same at the end; beta rises linearly")
    device: str = _about("auto, cpu, cuda or cuda:N")
    backend: Literal["auto", "torch", "fused"] = _about("auto, torch (autograd) or fused (Numba)")
    threads: Few | None = _about("torch's CPU threads; null: 1, or all cores for large images")
    agent: Annotated[DQNSettings | TD3Settings | SACSettings, Field(discriminator="kind")]
    network: NetworkSettings
    replay: ReplaySettings
    preprocess: PreprocessSettings
    atari: AtariSettings
    train: TrainSettings
    eval: EvalSettings
    log: LogSettings
    checkpoint: CheckpointSettings
    apex: ApexSettings

    @model_validator(mode="after")
    def _known_device(self) -> "Settings":
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", self.device):
            raise ValueError(f"device={self.device} is unknown: use auto, cpu, cuda or cuda:N")
        return self

    @model_validator(mode="after")
    def _dueling_needs_q_values(self) -> "Settings":
        if self.network.dueling and self.agent.kind != "dqn":
            raise ValueError(f"network.dueling is for DQN and Rainbow, not for {self.agent.name}")
        return self

    @property
    def horizon(self) -> int:
        return self.train.horizon or self.steps

    @property
    def checkpoint_every(self) -> int:
        every = self.checkpoint.every
        return min(max(self.steps // 5, 10_000), 250_000) if every is None else every

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


def validate(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise SettingsError(_explain(error.errors()[0])) from None


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted keys."""
    flat = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping) and value
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat


def described_keys(
    section: type[Section] = Settings, prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Each dotted key with its description. A key that several agents share comes once for each."""
    for name, field in section.model_fields.items():
        if field.description:
            yield prefix + (field.alias or name), field.description
            continue
        for option in get_args(field.annotation) or [field.annotation]:
            if isinstance(option, type) and issubclass(option, Section):
                yield from described_keys(option, f"{prefix}{name}.")


def unknown_key(key: str) -> str:
    known = [*dict(described_keys()), "agent", "network", "replay", "run_dir", "resume"]
    if key.startswith("env_kwargs."):
        return f"{key} is new, so it needs a plus: +{key}=..."
    if key in known:
        return f"{key} does not apply to the chosen {key.split('.')[0]}; see --help"
    same_ending = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    close = same_ending or difflib.get_close_matches(key, known, n=1)
    return f"unknown setting {key}; " + (f"did you mean {close[0]}?" if close else "see --help")


def _explain(problem: Mapping[str, Any]) -> str:
    path = [str(part) for part in problem["loc"]]
    if path[:1] == ["agent"]:
        del path[1:2]  # The union's tag.
    key, value = ".".join(path), problem["input"]
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if problem["type"] == "extra_forbidden":
        return unknown_key(next(iter(flatten({key: value}))))
    if problem["type"] == "missing":
        return f"{key} is missing; a config of your own should list train under defaults"
    if isinstance(value, Mapping):
        return f"{key}: {reason}" if key else reason
    if problem["type"] == "bool_type":
        reason = "must be true or false"
    if key in ("alpha", "beta", "beta_end"):
        reason = "must be a number within 0 to 1"
    if problem["type"] == "less_than_equal" and isinstance(value, int):
        reason += f". A comma separates sweep values: for 0,{value} write 0.{value}"
    return f"{key}={value}: {reason}"
