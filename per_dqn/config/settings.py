"""Every setting, with its type, its default and its line of help."""

from collections.abc import Container, Mapping
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Final, Literal

import pydantic
from pydantic import BeforeValidator, Field, JsonValue, StrictBool, field_validator, model_validator

from per_dqn.config.names import given_classes, named
from per_dqn.secrets import hidden, may_be_equal

AUTO: Final = "auto"  # Leaves a setting to the run.
NO_ENV: Final = "none"  # The `env` of a run that learns from a log alone.
LIVE_ENV: Final = "LiveSystem"  # That of a run of `Live`.
BUILT_IN_NETWORK = "per_dqn.networks.Network"
# For these, `auto` becomes a value as soon as the other settings are known.
FOLLOWING = (
    *("network.dueling", "train.learning_starts", "train.every"),
    *("imitation.priority_bonus", "imitation.pretrain_updates"),
)
SUPPORT = 100.0  # The categorical head reaches this far each way, unless v_min or v_max is set.
LOWEST_BONUS = -1.0  # Munchausen's log policy is cut off here.
_CARRIED: set[type] = set()  # Keeps alive the classes that came from another process.
_DEVICES = r"^(auto|cpu|mps|cuda(:[1-9]?[0-9])?)$"


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _name(value: Any) -> str:
    if not isinstance(value, str) and not callable(value):
        raise ValueError("must be a class, or its name as module.Class")
    return value if isinstance(value, str) else named(value)


def _is(default: Any, description: str, **constraints: Any) -> Any:
    return Field(default, description=description, **constraints)


Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_number)]
Real = Annotated[float, Field(gt=-1e30, lt=1e30), BeforeValidator(_number)]  # Safe as a float32.
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, lt=1e30), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0, lt=1e30), BeforeValidator(_number)]
Auto = Literal["auto"]
Switch = StrictBool | Auto
Target = Annotated[str, pydantic.PlainValidator(_name)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_auto(cls, values: Any) -> Any:
        """`auto` is as good as leaving a key out. So is None, where it can mean nothing else."""
        if not isinstance(values, dict):
            return values
        values = values.copy()
        for key in values.keys() & cls.model_fields.keys() - {"name"}:
            is_auto = isinstance(values[key], str) and values[key] == AUTO
            if is_auto or (values[key] is None and cls.model_fields[key].default == AUTO):
                del values[key]
        return values


class Pluggable(Section, extra="allow", serialize_by_alias=True):
    """A section that names a class. Further keys go to that class, which must accept them."""

    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)
    target: Target = Field(alias="_target_")


# `mine.Class` is short for `{_target_: mine.Class}`.
_Short = BeforeValidator(lambda v: v if isinstance(v, dict | Pluggable) else {"_target_": v})
Named = Annotated[Pluggable, _Short]


class AgentSettings(Pluggable):
    """The defaults are the actor-critics'. The rest of a run asks what is declared here."""

    actions: ClassVar[str] = "continuous"
    takes_masks: ClassVar[bool] = False
    imitates: ClassVar[bool] = False  # Learns from demonstrated actions, and not only rewards.
    explores_by_epsilon: ClassVar[bool] = False
    rule: ClassVar[Any] = None
    cuts_returns: ClassVar[Any] = False
    outputs_per_action: ClassVar[Any] = 1
    support: ClassVar[Any] = None
    fixes_units: ClassVar[Any] = False
    exploring: ClassVar[tuple[str, ...]] = ()  # The keys that `init_from` fills in, unless set.
    usual_gamma: ClassVar[float] = 0.99  # What `auto` stands for, until the run decides otherwise.
    usual_n_step: ClassVar[int] = 1
    usual_every: ClassVar[int] = 1  # For `train.every`.
    usual_priority_bonus: ClassVar[float] = 1.0

    name: str
    lr: NonNegative = _is(1e-3, "Adam's learning rate")
    lr_end: NonNegative | None = _is(0.0, "the same at the end, reached linearly; null: lr")
    adam_eps: Positive = _is(1e-8, "Adam's epsilon")
    gamma: Share | Auto = _is(AUTO, "discount factor; auto: 1 where episodes are bound to end")
    finite_horizon: Switch = _is(AUTO, "a time limit ends the return; auto: if a clock shows it")
    batch_size: Count = _is(128, "transitions in one update")
    n_step: Count | Auto = _is(1, "rewards summed before bootstrapping")
    loss: Literal["huber", "mse"] = _is("mse", "huber or mse")
    huber_delta: Positive = _is(1.0, "where the Huber loss turns linear")
    max_grad_norm: Positive | None = _is(None, "clip the gradient's norm; null: off")
    target_every: Count = _is(1, "updates between target updates")
    tau: Annotated[Positive, Field(le=1)] = _is(0.01, "how far the target moves; 1: a hard copy")
    priority: Literal["error", "reducible"] = _is("error", "error, or reducible (replay=relo)")
    bound_values: Switch = _is(AUTO, "keep bootstrapped values within what the rewards allow")
    conservatism: NonNegative = _is(0.0, "how near to keep to a log's actions; auto: by its size")

    @property
    def first_gamma(self) -> float:
        return self.usual_gamma if self.gamma == AUTO else self.gamma

    @property
    def first_n_step(self) -> int:
        """It is also the most: a run only ever lowers it."""
        return self.usual_n_step if self.n_step == AUTO else self.n_step


class DQNSettings(AgentSettings):
    actions: ClassVar[str] = "discrete"
    takes_masks: ClassVar[bool] = True
    imitates: ClassVar[bool] = True
    explores_by_epsilon: ClassVar[bool] = True
    exploring = "epsilon_start", "epsilon_end", "hold_fraction"
    usual_gamma, usual_n_step = 0.995, 5
    usual_every, usual_priority_bonus = 2, 5.0

    target: Target = _is("per_dqn.agents.DQN", "the agent's class", alias="_target_")
    name: str = "dqn"
    kind: Literal["dqn"] = "dqn"
    lr: NonNegative = 1.5e-3
    batch_size: Count = 64
    n_step: Count | Auto = AUTO
    loss: Literal["huber", "mse"] = "huber"
    huber_delta: Positive = 100.0  # A narrow one learns the median, and ignores rare rewards.
    max_grad_norm: Positive | None = 10.0
    target_every: Count = 25
    tau: Annotated[Positive, Field(le=1)] = 1.0
    double: StrictBool = _is(True, "double Q-learning")
    munchausen: StrictBool = _is(False, "Munchausen targets, in place of double Q")
    target_rule: Named | None = _is(None, "a target rule's class, in place of both")
    munchausen_tau: Positive = _is(0.03, "the temperature of Munchausen's softmax policy")
    munchausen_alpha: Share = _is(0.9, "how much of its log is added to the reward")
    advantage_learning: Switch = _is(AUTO, "widen the gaps between actions' values")
    remove_luck: Switch = _is(AUTO, "a control variate takes the next state's noise out of targets")
    random_steps: Whole | Auto = _is(
        AUTO, "steps before values guide play; auto: till rewards vary"
    )
    seek_steps: Whole | Auto = _is(AUTO, "explore=deep: steps until most episodes turn greedy")
    epsilon_start: Share = _is(1.0, "share of random actions at the start")
    epsilon_end: Share = _is(0.05, "share of random actions once epsilon has fallen")
    epsilon_fraction: Share = _is(0.1, "share of the run over which epsilon falls")
    hold_zipf: Annotated[Real, Field(gt=1)] | None = _is(2.0, "hold random actions Zipf(this) long")
    hold_fraction: Share | None = _is(0.1, "share of the run with such holds; null: all")
    cut_returns: StrictBool = _is(True, "end n-step returns at an exploring action")
    noisy: StrictBool = _is(False, "explore with noisy layers")
    noise_std: Positive = _is(0.5, "the noisy layers' first scale")
    categorical: StrictBool = _is(False, "learn a distribution of returns (C51)")
    atoms: Annotated[Count, Field(ge=2)] = _is(51, "values in that distribution")
    v_min: Real | Auto = _is(AUTO, "its lowest value; auto: fitted to the task")
    v_max: Real | Auto = _is(AUTO, "its highest value; auto: fitted to the task")
    branches: Switch = _is(AUTO, "a branch for each part of an action; auto: if there are many")
    head: Named | None = _is(None, "a value head's class of your own")

    @property
    def rule(self) -> Literal["munchausen", "own", "double", "max"]:
        """What predictions are moved toward."""
        if self.munchausen or self.target_rule:
            return "munchausen" if self.munchausen else "own"
        return "double" if self.double else "max"

    def epsilons(self, horizon: int) -> tuple[float, float, float]:
        """The first, the last, and the steps between them. It never rises."""
        start = max(self.epsilon_start, self.epsilon_end)
        return start, self.epsilon_end, self.epsilon_fraction * horizon

    @property
    def cuts_returns(self) -> bool:
        return self.cut_returns

    @property
    def outputs_per_action(self) -> int:
        return self.atoms if self.categorical else 1

    @property
    def support(self) -> Any:
        """The range of a head of atoms, in the units that the network learns; else None."""
        low = -SUPPORT if self.v_min == AUTO else self.v_min
        high = SUPPORT if self.v_max == AUTO else self.v_max
        low += LOWEST_BONUS * self.munchausen  # A bad action lies that much lower.
        return (low, high) if self.categorical or self.head else None

    @property
    def fixes_units(self) -> bool:
        """A support that the user has set is in the user's units, and so keeps values in them."""
        return self.categorical and {self.v_min, self.v_max} != {AUTO}


class TD3Settings(AgentSettings):
    exploring = ("exploration_noise",)

    target: Target = Field(default="per_dqn.agents.TD3", alias="_target_")
    name: str = "td3"
    kind: Literal["td3"] = "td3"
    critics: Count = _is(2, "critics, of which the lowest makes the target")
    policy_delay: Count = _is(2, "critic updates per actor and target update")
    target_noise: NonNegative = _is(0.2, "noise on the target's action, for actions in [-1, 1]")
    target_noise_clip: NonNegative = _is(0.5, "the bound on that noise")
    exploration_noise: NonNegative = _is(0.1, "noise on the actions taken")


class SACSettings(AgentSettings):
    target: Target = Field(default="per_dqn.agents.SAC", alias="_target_")
    name: str = "sac"
    kind: Literal["sac"] = "sac"
    critics: Count = 2
    # At 1, a short run prefers its entropy bonus to reaching a goal.
    temperature: Positive = _is(0.1, "the entropy temperature's first value; it is then learned")
    target_entropy: Real | Auto = _is(AUTO, "auto: minus the number of action dimensions")


_Agent = DQNSettings | TD3Settings | SACSettings
AGENTS: dict[str, type[_Agent]] = {"dqn": DQNSettings, "td3": TD3Settings, "sac": SACSettings}


class NetworkSettings(Pluggable):
    target: Target = _is(BUILT_IN_NETWORK, "an nn.Module(input_shape, outputs)", alias="_target_")
    encoder: Named | None = _is(None, "your feature extractor; our layers and heads go on it")
    hidden: list[Count] = _is([128, 128], "widths of the hidden layers")
    dueling: Switch = _is(AUTO, "value and advantage streams; auto: DQN without images")
    activation: Any = _is("auto", "relu, silu, or auto: silu under a control variate")
    layer_norm: Any = _is(True, "LayerNorm in the hidden layers")
    conv: list[tuple[Count, Count, Count]] | Auto = _is(AUTO, "[[channels,kernel,stride],...]")

    @property
    def convolutions(self) -> list[tuple[int, int, int]] | None:
        """As a network takes them: with None, it fits them to the image."""
        return None if self.conv == AUTO else self.conv

    @property
    def users_class(self) -> str | None:
        """The key and the name of the user's code in it, if there is any."""
        if self.target != BUILT_IN_NETWORK:
            return f"network._target_={self.target}"
        return f"network.encoder={self.encoder.target}" if self.encoder else None

    def for_its_class(self, suggested: Container[str]) -> dict[str, None]:
        """A user's network may have these two parameters too, and gets only what the user sets."""
        choices: Any = {"activation": ["auto", "relu", "silu"], "layer_norm": [True, False]}
        if self.target != BUILT_IN_NETWORK:
            given = [key for key in self.model_fields_set if f"network.{key}" not in suggested]
            return dict.fromkeys(choices.keys() - given)
        for key, allowed in choices.items():
            if repr(getattr(self, key)) not in map(repr, allowed):
                raise ValueError(f"{key} must be one of {allowed}, not {getattr(self, key)!r}")
        return {}


class RecurrentSettings(Section):
    size: Annotated[Count, Field(le=4096, multiple_of=4)] = _is(64, "memory: numbers in the state")
    length: Annotated[Count, Field(ge=3)] = _is(64, "memory: steps in a replayed sequence")
    burn_in: Count = _is(4, "memory: the first of them, which only build the state")


class ReplaySettings(Pluggable):
    # Each scheme has only some of these.
    scheme_keys: ClassVar = {"eps", "clip", "kappa", "relative", "omega", "halvings"}

    target: Target = _is("per_dqn.replay.Smoothed", "the scheme's class", alias="_target_")
    name: str = "smoothed"
    capacity: Count = _is(100_000, "transitions kept")
    uniform_mix: Share = _is(0.0, "share of draws that are uniform")
    recent_mix: Share = _is(0.0, "share of draws that favour recent transitions")
    update_every: Count = _is(1, "write priorities back in one batch every this many updates")
    provenance: StrictBool = _is(True, "keep steps, episodes and draws for load_replay")
    fields: list[Named] = _is([], "classes that each store one more thing per transition")
    stages: list[Named] = _is([], "classes between the collector and the buffer")
    eps: NonNegative = _is(None, "added to each error (smoothed, proportional, rank, reaper)")
    clip: Positive | None = _is(None, "cap on the absolute error (smoothed, proportional)")
    halvings: NonNegative = _is(None, "of a weight, from the newest item to the oldest (smoothed)")
    kappa: Positive = _is(None, "lowest priority, and Huber threshold (lap)")
    relative: StrictBool = _is(None, "kappa counts in mean errors, not in their units (lap)")
    omega: Share = _is(None, "how strongly reliability counts (reaper)")

    @property
    def options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.scheme_keys & self.model_fields_set}


class PreprocessSettings(Section):
    frame_stack: Count = _is(1, "observations stacked into one")
    clip_rewards: StrictBool = _is(False, "clip rewards to [-1, 1], for learning only")
    image: StrictBool | dict[str, JsonValue] | Auto = _is(AUTO, "true, false or {PART:true,...}")


class NormalizeSettings(Section):
    observations: StrictBool = _is(True, "centre and scale each number by the data")
    values: StrictBool = _is(True, "learn values in a unit fitted to the rewards")
    robust: StrictBool = _is(True, "keep extreme observations and rewards from doing harm")
    ignore_outliers: Switch = _is(AUTO, "leave them out of a feature's mean and deviation")
    clip_rare_rewards: Switch = _is(AUTO, "clip an extreme reward until it recurs")
    center_rewards: Switch = _is(AUTO, "take the average reward off each step")


class ImitationSettings(Section):
    priority_bonus: NonNegative = _is(5.0, "added to a demonstration's error; auto: DQN 5, else 1")
    margin: NonNegative = _is(5.0, "DQN: the lead that a demonstrated action should have")
    weight: NonNegative = _is(10.0, "DQN: how much falling short of that lead counts")
    pretrain_updates: Whole = _is(2000, "DQN: updates on them first; auto: 2000, init_from 0")
    fraction: Share | None = _is(0.3, "share of the run over which imitation fades; null: never")


class ColumnSettings(Section, coerce_numbers_to_str=True):
    """With `auto`, a column is known by its usual name. `false` says that there is none."""

    observation: list[str] | str = _is(AUTO, "data: what was known; auto: all other columns")
    action: list[str] | str = _is(AUTO, "data: what was done, in one column or several")
    reward: str = _is(AUTO, "data: what that gained")
    episode: str | Literal[False] = _is(AUTO, "data: the id of the row's episode")
    time: str | Literal[False] = _is(AUTO, "data: what orders an episode's rows")
    terminated: str | Literal[False] = _is(AUTO, "data: whether the step ended its episode")
    truncated: str | Literal[False] = _is(AUTO, "data: whether the episode was cut off here")
    decimal: Literal["point", "comma"] = _is("point", "data: or comma, for numbers such as 1,5")


class AtariSettings(Section):
    sticky_actions: Share | Auto = _is(AUTO, "chance of repeating an action; auto: the id's own")
    noop_max: Whole = _is(30, "most no-ops at the start of a game")
    frame_skip: Count = _is(4, "emulator frames per step")
    life_loss_terminal: StrictBool = _is(False, "a lost life ends the return, for learning only")


class TrainSettings(Section):
    learning_starts: Whole = _is(1000, "steps before updates; auto: 1000, half the run at most")
    every: Count = _is(2, "steps between rounds of updates; auto: 2 for DQN, else 1")
    updates: Count = _is(1, "updates in each round")
    horizon: Count | Auto = _is(AUTO, "steps over which the schedules run; auto: steps")
    precision: Literal["float32", "bfloat16"] = _is("float32", "or bfloat16, for images")
    compile: StrictBool = _is(False, "pass the networks through torch.compile")


class EvalSettings(Section):
    every: Whole = _is(5000, "steps between evaluations; 0: only at the end")
    episodes: Whole = _is(10, "greedy episodes in each; 0: no evaluation at all")
    max_steps: Count | None = _is(None, "cut episodes here; null: play them out")
    stop_at: Real | None = _is(None, "end the run when an evaluation reaches this")
    env: str | None = _is(None, "a held-out environment to evaluate on; null: env")
    env_kwargs: dict[str, JsonValue] = _is({}, "its arguments, or else changes to env_kwargs")
    env_factory: Target | None = None  # The callable that `train(eval_env=...)` was given.
    share_env: StrictBool = _is(False, "evaluate on the training environment, between episodes")


class LogSettings(Section):
    every: Count = _is(1000, "steps between points on the curves")
    info: list[str] = _is([], "numbers to log from each episode's last info: [KEY,...]")


class CheckpointSettings(Section):
    every: Whole | Auto = _is(AUTO, "steps between them; 0: at the end; auto: about steps/5")


class ApexSettings(Section):
    send_every: Count = _is(100, "transitions in one message from an actor")
    refresh_every: Count = _is(400, "an actor's steps between fresh weights")
    timeout: Positive = _is(1800.0, "seconds of silence after which a peer counts as dead")


class Settings(Section, validate_default=True):
    env: str = _is("CartPole-v1", "any Gymnasium id, or module:Id")
    env_kwargs: dict[str, JsonValue] = _is({}, "passed to the environment: env_kwargs.NAME=VALUE")
    env_factory: Target | None = None  # The callable that `train(env=...)` was given.
    wrappers: list[Named] = _is([], "wrap the environment: [{_target_:NAME,...},...]")
    replayable: StrictBool = _is(True, "false: never send an old action again, as on resuming")
    action_mask: Switch = _is(AUTO, "take only legal actions; auto: if they are marked")
    memory: StrictBool = _is(False, "act on the whole episode so far")
    explore: Literal["epsilon", "deep"] = _is("epsilon", "or deep, where rewards are hard to find")
    hindsight: Whole = _is(0, "goal environments: copies of each step, aimed at later goals")
    demos: str | None = _is(None, "demonstrations: a Minari dataset's id or folder", min_length=1)
    data: Target | None = _is(None, "a log to learn from: CSV, Parquet or a Minari dataset")
    num_envs: Count = _is(1, "environments to collect from")
    env_workers: Whole = _is(0, "processes that step them; 0: this one")
    init_from: str | None = _is(None, "start from this run's weights and scaling")
    tracker: Literal["wandb", "mlflow"] | None = _is(None, "wandb or mlflow")
    callbacks: list[Named] = _is([], "subclasses of per_dqn.Callback: [NAME,...]")
    seed: Whole = _is(0, "the same seed gives the same run on a CPU")
    steps: Count = _is(100_000, "environment steps in all; 1e5 works too")
    alpha: Share = _is(1.0, "how strongly priorities count: 0 is uniform")
    beta: Share = _is(1.0, "how much of the sampling bias the weights undo, at the start")
    beta_end: Share = _is(1.0, "the same at the end; beta rises linearly")
    device: str = _is("auto", "cpu, cuda, cuda:N or mps", pattern=_DEVICES)
    backend: Literal["auto", "torch", "fused"] = _is("auto", "torch, or fused (compiled for CPUs)")
    threads: Count | Auto = _is(AUTO, "CPU threads; auto: all cores for large networks, else 1")
    agent: Annotated[_Agent, Field(discriminator="kind")] = DQNSettings()
    network: NetworkSettings = NetworkSettings()
    recurrent: RecurrentSettings = RecurrentSettings()
    replay: ReplaySettings = ReplaySettings()
    preprocess: PreprocessSettings = PreprocessSettings()
    normalize: NormalizeSettings = NormalizeSettings()
    imitation: ImitationSettings = ImitationSettings()
    columns: ColumnSettings = ColumnSettings()
    atari: AtariSettings = AtariSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    log: LogSettings = LogSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    apex: ApexSettings = ApexSettings()

    @field_validator("network")
    @classmethod
    def _network_follows(cls, section: NetworkSettings, info: pydantic.ValidationInfo) -> Any:
        """The context may name the environment's `family`, and keys that were only `suggested`."""
        agent, context = info.data.get("agent", DQNSettings()), info.context or {}
        changes: dict[str, Any] = {**section.for_its_class(context.get("suggested", ()))}
        if section.dueling == AUTO:
            fits = section.target == BUILT_IN_NETWORK and agent.actions == "discrete"
            changes["dueling"] = fits and context.get("family") in (None, "tabular")
        return section.model_copy(update=changes)

    @field_validator("imitation")
    @classmethod
    def _imitation_follows(cls, section: ImitationSettings, info: pydantic.ValidationInfo) -> Any:
        changes = _unless_set(section, info, "priority_bonus")
        if info.data.get("init_from") and info.data.get("demos"):  # The policy may be the better.
            changes |= (
                {} if _is_users(section, info, "pretrain_updates") else {"pretrain_updates": 0}
            )
        return section.model_copy(update=changes)

    @field_validator("train")
    @classmethod
    def _train_follows(cls, section: TrainSettings, info: pydantic.ValidationInfo) -> Any:
        changes = _unless_set(section, info, "every")
        if not _is_users(section, info, "learning_starts"):
            horizon = info.data.get("steps", 0) if section.horizon == AUTO else section.horizon
            changes["learning_starts"] = min(section.learning_starts, horizon // 2)
        return section.model_copy(update=changes)

    @model_validator(mode="after")
    def _keys_that_conflict(self) -> "Settings":
        agent, workers = self.agent, self.env_workers
        for_q_values = {"network.dueling": self.network.dueling, "memory": self.memory}
        for key, on in (for_q_values | {"explore=deep": self.explore == "deep"}).items():
            if on and agent.actions != "discrete":
                raise ValueError(f"{key} is for DQN and Rainbow, not for {agent.name}")
        if getattr(agent, "seek_steps", 0) not in (0, AUTO) and self.explore != "deep":
            raise ValueError("agent.seek_steps is for explore=deep")
        if self.action_mask is True and not agent.takes_masks:
            raise ValueError(f"action_mask is for DQN and Rainbow, not for {agent.name}")
        if agent.support and agent.support[0] >= agent.support[1]:
            raise ValueError("agent.v_min ({}) must be below v_max ({})".format(*agent.support))
        if agent.rule == "munchausen" and agent.target_rule:  # type: ignore[union-attr]
            raise ValueError("agent.munchausen is a target rule, and so is target_rule; choose one")
        if self.hindsight and self.preprocess.frame_stack > 1:
            raise ValueError("hindsight can't relabel a stack; set preprocess.frame_stack=1")
        if self.hindsight and self.replay.name == "reaper":
            raise ValueError("replay=reaper needs whole episodes, and hindsight's copies form none")
        if self.replay.uniform_mix + self.replay.recent_mix > 1:
            raise ValueError("replay.uniform_mix and replay.recent_mix must add up to 1 at most")
        if self.eval.stop_at is not None and not self.eval.episodes:
            raise ValueError("eval.stop_at waits for an evaluation, and eval.episodes=0 makes none")
        if self.data is None and self.columns != ColumnSettings():
            raise ValueError("columns names those of a log; give that with data=FILE")
        if agent.conservatism and self.env != NO_ENV:
            raise ValueError("agent.conservatism is for a run on a log alone, with data and no env")
        if agent.conservatism and agent.kind == "sac":
            raise ValueError("agent=sac can't keep to a log's actions; use agent=td3")
        if workers > self.num_envs:
            raise ValueError(f"env_workers needs as many environments; add num_envs={workers}")
        return self

    @model_validator(mode="after")
    def _what_memory_needs(self) -> "Settings":
        length, burn_in = self.recurrent.length, self.recurrent.burn_in
        others = {"hindsight": self.hindsight, "demos": self.demos}
        for key, on in (others | {"replay.stages": self.replay.stages}).items():
            if on and self.memory:
                raise ValueError(f"memory replays steps as they were made, so it can't use {key}")
        if self.memory and self.agent.batch_size % length:
            raise ValueError(f"agent.batch_size must be a multiple of recurrent.length ({length})")
        if burn_in > length - 2:
            raise ValueError(f"recurrent.burn_in must be {length - 2} at most, to leave a step")
        return self

    @property
    def title(self) -> str:
        """Of the task: the environment, or else the log."""
        return PurePath(self.data).name if self.data and self.env == NO_ENV else self.env

    @property
    def stored_steps(self) -> int:
        """In one stored transition. With memory, returns are summed when they are replayed."""
        return 1 if self.memory else self.agent.first_n_step

    @property
    def scales_values(self) -> bool:
        return self.normalize.values and not self.agent.fixes_units

    @property
    def horizon(self) -> int:
        return self.steps if self.train.horizon == AUTO else self.train.horizon

    @property
    def checkpoint_every(self) -> int:
        every = self.checkpoint.every
        return min(max(self.steps // 5, 10_000), 250_000) if every == AUTO else every

    def as_dict(self, secrets: bool = False) -> dict[str, Any]:
        """As JSON data. Without `secrets`, it is safe to write and to print."""
        unused = self.replay.scheme_keys - self.replay.options.keys()
        values = self.model_dump(mode="json", exclude={"replay": unused})
        return values if secrets else hidden(values)

    def __getstate__(self) -> dict[Any, Any]:
        """Another process can't import the class of a value that a script has defined."""
        text = repr(vars(self))
        classes = {name: c for name, c in given_classes.items() if f"'_target_': '{name}'" in text}
        return super().__getstate__() | {"classes": classes}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        given_classes.update(state["classes"])
        _CARRIED.update(state["classes"].values())

    def by_key(self) -> dict[str, Any]:
        return flatten(self.as_dict())

    def differences(self, other: "Settings") -> dict[str, tuple[Any, Any]]:
        """By dotted key, this value and the other's. Of secrets, only what is known to differ."""
        own, others = self.by_key(), other.by_key()
        keys = [key for key in own | others if not key.endswith("env_kwargs")]  # Only if empty.
        pairs = {key: (own.get(key, "unset"), others.get(key, "unset")) for key in keys}
        return {key: two for key, two in pairs.items() if not may_be_equal(*two, key)}


def _unless_set(section: Section, info: pydantic.ValidationInfo, key: str) -> dict[str, Any]:
    """What is usual for the agent."""
    usual = getattr(info.data.get("agent", DQNSettings), f"usual_{key}")
    return {} if key in section.model_fields_set else {key: usual}


def _is_users(section: Section, info: pydantic.ValidationInfo, key: str) -> bool:
    suggested = (info.context or {}).get("suggested", ())
    return key in section.model_fields_set and f"{info.field_name}.{key}" not in suggested


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted keys."""
    flat = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping) and value
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat
