"""A run's first lines: the task, and the algorithm that will run on it."""

from collections.abc import Iterator
from typing import Any

from per_dqn.adapt.decisions import Decisions
from per_dqn.agents.learner import Learner
from per_dqn.config import DQNSettings, Settings
from per_dqn.envs import goals
from per_dqn.job.build import Built
from per_dqn.training import native

_TARGETS = {"double": "double Q", "max": "Q-learning", "munchausen": "Munchausen"}


def lines(built: Built) -> Iterator[str]:
    envs, learner, decisions = built.envs, built.trainer.learner, built.trainer.adapter.decisions
    settings, why_plain = envs.settings, native.obstacle(built.trainer)
    yield (
        f"{settings.title}: {settings.agent.name} with {settings.replay.name} replay, "
        f"{settings.steps:,} steps, seed {settings.seed}, on {learner.device}"
    )
    yield f"Algorithm: {', '.join(_algorithm(settings, decisions, learner))}"
    yield f"Replay: {', '.join(_replay(settings))}"
    yield f"Left to auto: {', '.join(decisions.left_to_auto) or 'nothing'}"
    yield f"Backend: {learner.backend} ({built.backend_reason})"
    yield f"Path: plain ({why_plain})" if why_plain else "Path: native (one call for each step)"
    yield from built.notes or envs.task.summary()
    if not settings.hindsight and goals.has_goals(envs.task.observations.space):
        yield "Hint: this environment has goals; hindsight=4 learns from the missed ones."


def _algorithm(settings: Settings, decisions: Decisions, learner: Learner) -> Iterator[str]:
    agent: Any = settings.agent
    in_force, loss = decisions.in_force, "squared error"
    if agent.loss == "huber":
        floor = "the priorities' floor" if "kappa" in settings.replay.options else None
        loss = f"Huber loss (threshold {floor or format(agent.huber_delta, 'g')})"
    if not agent.target.startswith("per_dqn."):
        yield f"{agent.target}, which may change any of this"
    if isinstance(agent, DQNSettings):
        yield f"{agent.target_rule.target if agent.target_rule else _TARGETS[agent.rule]} target"
        head = f"categorical head of {agent.atoms} atoms" if agent.categorical else "scalar head"
        head = f"{agent.head.target} head" if agent.head else head
        head += " with a branch for each part" * bool(in_force.get("agent.branches"))
        yield "dueling " * bool(settings.network.dueling) + "noisy " * agent.noisy + head
        loss = "its loss" if agent.head else "KL loss" if agent.categorical else loss
    else:
        critics = f"the lowest of {agent.critics} critics" if agent.critics > 1 else "one critic"
        yield f"{'soft ' * (agent.kind == 'sac')}target from {critics}, scalar head"
    yield from ["recurrent"] * settings.memory
    n = 1 if settings.memory and learner.head.size > 1 else in_force["agent.n_step"]
    returns = f"Q(lambda) over {n} steps" if settings.memory and n > 1 else f"{n}-step returns"
    yield returns + " cut at exploring actions" * (agent.cuts_returns and n > 1)
    yield f"gamma {in_force['agent.gamma']:g}"
    yield loss
    yield from ["scaled observations"] * learner.scaling.scales_observations
    yield from (name for name, is_on in _additions(settings, in_force).items() if is_on)


def _additions(settings: Settings, in_force: dict[str, Any]) -> dict[str, Any]:
    return {
        "time limits count as terminal": in_force["agent.finite_horizon"],
        "scaled values": settings.scales_values,
        "rewards clipped to [-1, 1]": settings.preprocess.clip_rewards,
        "rare rewards clipped": in_force["normalize.clip_rare_rewards"],
        "centered rewards": in_force["normalize.center_rewards"],
        "bounded values": in_force["agent.bound_values"],
        "control variate": in_force.get("agent.remove_luck"),
        "advantage learning": in_force.get("agent.advantage_learning"),
        "deep exploration": settings.explore == "deep",
        "conservative": settings.agent.conservatism,
        "hindsight": settings.hindsight,
        "demonstrations": settings.demos,
    }


def _replay(settings: Settings) -> Iterator[str]:
    replay = settings.replay
    yield replay.name if replay.target.startswith("per_dqn.") else replay.target
    if not replay.target.endswith(".Uniform"):
        yield f"alpha {settings.alpha:g}"
        beta, end = settings.beta, settings.beta_end
        yield f"beta {beta:g}" if beta == end else f"beta {beta:g} to {end:g}"
    if replay.options.get("halvings") and settings.alpha:
        yield f"weights halved {settings.alpha * replay.halvings:g} times over the buffer's ages"
    if settings.agent.priority == "reducible":
        yield "priorities from the reducible loss"
    for kind, share in ("uniform", replay.uniform_mix), ("recent", replay.recent_mix):
        yield from [f"{share:.0%} of draws {kind}"] * bool(share)
    yield f"batches of {settings.agent.batch_size:,} from the last {replay.capacity:,} transitions"
