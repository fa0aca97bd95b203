"""Typed settings. The descriptions here are the help.

Defaults live in configs/. A default here is what a run that was stored without the key did.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StrictBool,
    model_validator,
)

BUILT_IN_NETWORK = "per_dqn.networks.Network"
SUPPORT = 100.0  # The categorical head reaches this far each way, unless v_min or v_max is set.
LOWEST_BONUS = -1.0  # Munchausen's log policy is cut off here.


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


class Pluggable(Section):
    """A section that names a class. Further keys go to that class, which must accept them."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)
    __pydantic_extra__: dict[str, JsonValue]

    target: str = Field(alias="_target_")


# `mine.Class` is short for `{_target_: mine.Class}`.
Part = Annotated[Pluggable, BeforeValidator(lambda v: {"_target_": v} if type(v) is str else v)]
_AGENT_CLASS = "the agent's class, such as a subclass of per_dqn.agents.DQN"


class AgentSettings(Pluggable):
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
    target: str = _about(_AGENT_CLASS, alias="_target_", default="per_dqn.agents.DQN")
    double: StrictBool = _about("double Q-learning")
    epsilon_start: Share = _about("share of random actions at the start")
    epsilon_end: Share = _about("share of random actions once epsilon has fallen")
    epsilon_fraction: Share = _about("share of the run over which epsilon falls")
    hold_zipf: Annotated[Real, Field(gt=1)] | None = _about(
        "hold each random action for a Zipf(this) number of steps; null: one step"
    )
    hold_fraction: Share | None = _about(
        "share of the run with such holds; null: all", default=None
    )
    cut_returns: StrictBool = _about("end n-step returns at an exploring action", default=False)
    munchausen: StrictBool = _about("Munchausen targets, in place of double Q", default=False)
    munchausen_tau: Positive = _about("the temperature of their softmax policy", default=0.03)
    munchausen_alpha: Share = _about("how much of its log is added to the reward", default=0.9)
    noisy: StrictBool = _about("explore with noisy layers")
    noise_std: Positive = _about("the noisy layers' first scale")
    categorical: StrictBool = _about("learn a distribution of returns (C51)")
    atoms: Annotated[Few, Field(ge=2)] = _about("values in that distribution")
    v_min: Real | None = _about("its lowest value; null: fitted to the task")
    v_max: Real | None = _about("its highest value; null: fitted to the task")
    head: Part | None = _about("a value head's class; null: as categorical says", default=None)
    target_rule: Part | None = _about("a target rule's class; null: as double says", default=None)

    @property
    def support(self) -> tuple[float, float]:
        """The range of the categorical head, in the units that the network learns."""
        low, high = self.v_min, self.v_max
        low, high = -SUPPORT if low is None else low, SUPPORT if high is None else high
        return low + LOWEST_BONUS * self.munchausen, high  # A bad action lies that much lower.

    @model_validator(mode="after")
    def _one_target_rule(self) -> "DQNSettings":
        if self.munchausen and self.target_rule:
            raise ValueError("munchausen=true is a target rule, and so is target_rule; choose one")
        return self

    @model_validator(mode="after")
    def _ordered_range(self) -> "DQNSettings":
        low, high = self.support
        if low >= high:
            raise ValueError(f"v_min ({low}) must be below v_max ({high})")
        return self


class TD3Settings(AgentSettings):
    kind: Literal["td3"]
    target: str = _about(_AGENT_CLASS, alias="_target_", default="per_dqn.agents.TD3")
    critics: Few = _about("critics, of which the lowest makes the target")
    policy_delay: Count = _about("critic updates per actor and target update")
    target_noise: NonNegative = _about("noise on the target's action, for actions in [-1, 1]")
    target_noise_clip: NonNegative = _about("the bound on that noise")
    exploration_noise: NonNegative = _about("noise on the actions taken")


class SACSettings(AgentSettings):
    kind: Literal["sac"]
    target: str = _about(_AGENT_CLASS, alias="_target_", default="per_dqn.agents.SAC")
    critics: Few = _about("critics, of which the lowest makes the target")
    temperature: Positive = _about("the entropy temperature's first value; it is then learned")
    target_entropy: Real | None = _about("null: minus the number of action dimensions")


class NetworkSettings(Pluggable):
    target: str = _about("an nn.Module class, called as (input_shape, outputs)", alias="_target_")
    hidden: list[Count] = _about("widths of the hidden layers, such as [64,64]")
    dueling: StrictBool = _about("value and advantage streams; null: for DQN, except on images")
    layer_norm: StrictBool = _about("LayerNorm in the hidden layers", default=False)
    conv: list[tuple[Count, Count, Count]] | None = _about(
        "for images: [[channels,kernel,stride],...]; null: chosen by the image's size"
    )


class ReplaySettings(Pluggable):
    name: str
    target: str = _about("the priority scheme's class", alias="_target_")
    capacity: Count = _about("transitions kept")
    uniform_mix: Share = _about("share of draws that are uniform")
    update_every: Count = _about("write priorities back in one batch every this many updates")
    fields: list[Part] = _about("classes that each store one more thing per transition", default=[])
    stages: list[Part] = _about("classes between the collector and the buffer", default=[])
    # A scheme has only those of these that its config sets.
    eps: NonNegative = _about("added to each priority (proportional, rank, reaper)", default=0.0)
    clip: Positive | None = _about("cap on the absolute error (proportional)", default=None)
    kappa: Positive = _about("lowest priority, and Huber threshold (lap)", default=1.0)
    omega: Share = _about("how strongly reliability counts (reaper)", default=0.2)


class PreprocessSettings(Section):
    scale_by_bounds: StrictBool = _about("map each bounded observation to [-1, 1]")
    frame_stack: Few = _about("observations stacked into one")
    clip_rewards: StrictBool = _about("clip rewards to [-1, 1], for learning only")
    image: StrictBool | dict[str, StrictBool] | None = _about(
        "convolve the observation: true, false or {PART:true,...}; null: as the data suggest",
        default=None,
    )
    nested_images: StrictBool = _about("convolve images inside a Dict or Tuple", default=False)


class NormalizeSettings(Section):
    observations: StrictBool = _about("centre and scale each number by the data", default=False)
    values: StrictBool = _about("learn values in a unit fitted to the rewards", default=False)


class ImitationSettings(Section):
    priority_bonus: NonNegative = _about("added to a demonstration's error", default=1.0)
    margin: NonNegative = _about(
        "DQN: the lead that a demonstrated action should have", default=0.8
    )
    weight: NonNegative = _about("DQN: how much falling short of that lead counts", default=1.0)
    pretrain_updates: Whole = _about("DQN: updates on them before the first step", default=0)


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
    stop_at: Real | None = _about("end the run when an evaluation reaches this", default=None)
    env: str | None = _about("a held-out environment to evaluate on; null: env", default=None)
    env_kwargs: dict[str, JsonValue] = _about(
        "its arguments; with eval.env=null, changes to env_kwargs", default={}
    )
    env_factory: str | None = None  # The callable that `train(eval_env=...)` was given.
    share_env: StrictBool = _about(
        "evaluate on the training environment, between its episodes", default=False
    )


class LogSettings(Section):
    every: Count = _about("steps between points on the curves")
    info: list[str] = _about("numbers to log from each episode's last info: [KEY,...]", default=[])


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
    env_factory: str | None = None  # The callable that `train(env=...)` was given.
    wrappers: list[Part] = _about("wrap the environment: [{_target_:NAME,...},...]", default=[])
    action_mask: StrictBool | None = _about(
        "take only legal actions; null: wherever the environment marks them", default=False
    )
    memory: StrictBool = _about("act on the whole episode so far", default=False)
    explore: Literal["epsilon", "deep"] = _about("epsilon or deep", default="epsilon")
    hindsight: Annotated[Whole, Field(le=100)] = _about(
        "for goal environments: copies of each step, aimed at goals achieved later", default=0
    )
    demos: str | None = _about(
        "demonstrations: a Minari dataset's id or folder", default=None, min_length=1
    )
    num_envs: Few = _about("environments to collect from")
    env_workers: Whole = _about("processes that step them; 0: this one", default=0)
    init_from: str | None = _about("start from this run's weights and scaling", default=None)
    tracker: Literal["wandb", "mlflow"] | None = _about("wandb or mlflow", default=None)
    callbacks: list[Part] = _about("subclasses of per_dqn.Callback: [NAME,...]", default=[])
    seed: Whole = _about("the same seed gives the same run on a CPU")
    steps: Count = _about("environment steps in all; 1e5 and 100_000 both work")
    alpha: Share = _about("how strongly priorities count: 0 is uniform")
    beta: Share = _about("how much of the sampling bias the weights undo, at the start")
    beta_end: Share = _about("the same at the end; beta rises linearly")
    device: str = _about("auto, cpu, cuda, cuda:N or mps")
    backend: Literal["auto", "torch", "fused"] = _about("auto, torch (autograd) or fused (Numba)")
    threads: Few | None = _about("CPU threads; null: all cores for large networks, else 1")
    agent: Annotated[DQNSettings | TD3Settings | SACSettings, Field(discriminator="kind")]
    network: NetworkSettings
    replay: ReplaySettings
    preprocess: PreprocessSettings
    normalize: NormalizeSettings = NormalizeSettings()
    imitation: ImitationSettings = ImitationSettings()
    atari: AtariSettings
    train: TrainSettings
    eval: EvalSettings
    log: LogSettings
    checkpoint: CheckpointSettings
    apex: ApexSettings

    @model_validator(mode="after")
    def _known_device(self) -> "Settings":
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", self.device):
            raise ValueError(f"device={self.device} is unknown: use auto, cpu, cuda, cuda:N or mps")
        return self

    @model_validator(mode="after")
    def _options_that_need_q_values(self) -> "Settings":
        for key, on in ("network.dueling", self.network.dueling), ("action_mask", self.action_mask):
            if on and self.agent.kind != "dqn":
                raise ValueError(f"{key} is for DQN and Rainbow, not for {self.agent.name}")
        return self

    @model_validator(mode="after")
    def _options_that_hindsight_lacks(self) -> "Settings":
        if self.hindsight and self.preprocess.frame_stack > 1:
            raise ValueError("hindsight can't relabel a stack; set preprocess.frame_stack=1")
        if self.hindsight and self.replay.name == "reaper":
            raise ValueError("replay=reaper needs whole episodes, and hindsight's copies form none")
        return self

    @model_validator(mode="after")
    def _work_for_each_worker(self) -> "Settings":
        if self.env_workers > self.num_envs:
            raise ValueError(
                f"env_workers={self.env_workers} needs as many environments; "
                f"add num_envs={self.env_workers}"
            )
        return self

    @property
    def scales_values(self) -> bool:
        """A support that the user has set is in the user's units, and so keeps values in them."""
        agent = self.agent
        fixed = agent.kind == "dqn" and agent.categorical and {agent.v_min, agent.v_max} != {None}
        return self.normalize.values and not fixed

    @property
    def horizon(self) -> int:
        return self.train.horizon or self.steps

    @property
    def checkpoint_every(self) -> int:
        every = self.checkpoint.every
        return min(max(self.steps // 5, 10_000), 250_000) if every is None else every

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def by_key(self) -> dict[str, Any]:
        """Every setting under its dotted key, with those that a stored run lacks filled in."""
        return flatten(self.model_dump(mode="json"))


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted keys."""
    flat = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping) and value
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat
