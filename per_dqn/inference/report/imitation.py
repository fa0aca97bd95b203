"""Finding a tree that does well when it is in control, on episodes of its own."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from per_dqn.agents.exploration import Act
from per_dqn.envs.episodes import Episodes
from per_dqn.envs.masks import MASK
from per_dqn.inference.baselines import users_rule
from per_dqn.inference.policy import Policy
from per_dqn.inference.report import maps, tree
from per_dqn.inference.report.names import Features, Part
from per_dqn.inference.report.program import MaskForm, program, rule_from
from per_dqn.inference.report.steps import Sample, States, actions_in, as_stored, watched
from per_dqn.judge import Episode
from per_dqn.networks.greedy import GreedyQ
from per_dqn.training.evaluation import Watch

_ENOUGH_STEPS = 3000  # Of one round.
_LEAVES = 16, 16, 16, 8, 4, 2  # The most in each round's tree.
_MORE_LEAVES = 32, 32, 32  # Only while all fall short by more than the policy's returns vary.
_MOST_FEATURES = 12  # That one tree may ask about.


class Program(NamedTuple):
    text: str
    leaves: int


class Play(Protocol):
    def __call__(
        self, act: Act, seeds: Sequence[int], *watches: Watch, limit: int | None = None
    ) -> list[Episode]: ...


class Imitation:
    """Plays the policy on some of the `seeds`, to learn where it goes and what matters to it."""

    def __init__(
        self,
        policy: Policy,
        features: Features,
        parts: Sequence[Part],
        env: Episodes,
        play: Play,
        seeds: Sequence[int],
    ) -> None:
        self._policy, self._features, self._parts = policy, features, parts
        self._env, self._play = env, play
        env.reset(seeds[0])  # An episode's last state may have no mask.
        self._mask = None if env.mask is None else MaskForm.of(env.info[MASK], env.task.actions)
        sample, steps = Sample(), 0
        act, watch = watched(env, features, policy.choose, sample)
        self._played: list[Episode] = []
        while len(self._played) < len(seeds) and steps < _ENOUGH_STEPS:
            self._played += play(act, [seeds[len(self._played)]], watch)
            steps += self._played[-1].length
        self.seeds, self.met = seeds[: len(self._played)], sample.states()
        self.importance = maps.importance(policy, features, parts, self.met)
        chosen = (maps.ranked(column)[:_MOST_FEATURES] for column in self.importance.T)
        self._inputs = [tree.inputs_from(features, each) for each in chosen]

    def best_program(self) -> Program:
        """The smallest of those that do best.

        A tree's mistakes lead it where the policy never goes, so each round's tree plays, and the
        next also learns what the policy would have done there (DAgger; Ross et al., 2011).
        """
        lessons = [self._lessons(self.met)]
        returns: dict[Program, np.ndarray] = {}
        # A poor tree may never finish an episode.
        limit = max(each.length if each.cut else 2 * each.length + 10 for each in self._played)

        def try_out(leaves: int) -> None:
            by_part = zip(zip(*lessons, strict=True), self._inputs, self._parts, strict=True)
            trees = [tree.fit(*each, leaves) for each in by_part]
            shape = self._env.task.actions.space.shape or ()
            text = program(trees, self._features, self._parts, shape, self._mask)
            found = Program(text, sum(len(tree.splits_of(each)) + 1 for each in trees))
            if found not in returns:
                sample = Sample()
                act, watch = watched(self._env, self._features, self.rule(text), sample)
                returns[found] = _returns(self._play(act, self.seeds, watch, limit=limit))
                lessons.append(self._lessons(self.relabelled(sample.states())))

        for leaves in _LEAVES:
            try_out(leaves)
        own = _returns(self._played)
        for leaves in _MORE_LEAVES:
            if max(map(np.mean, returns.values())) < own.mean() - own.std():
                try_out(leaves)
        best = max(returns.values(), key=np.mean)
        return min((x for x in returns if _is_as_good(returns[x], best)), key=lambda x: x.leaves)

    def rule(self, text: str) -> Act:
        return users_rule(rule_from(text), self._env, self._features.frames > 1)

    def relabelled(self, states: States) -> States:
        """With the policy's actions."""
        return states._replace(actions=actions_in(self._policy, self._features, *states[:2]))

    def _lessons(self, states: States) -> list[tree.Lesson]:
        """One for each part.

        A choice counts by how much better it is than the usual one (VIPER; Bastani et al., 2018).
        """
        count, values, found = len(states.values), None, []
        if isinstance(self._policy.greedy, GreedyQ):
            values = self._policy.values(as_stored(self._features, states.values), states.masks)
            values = values if states.masks is None else np.where(states.masks, values, -np.inf)
        for number, inputs in enumerate(self._inputs):
            columns = np.reshape([each.of(states.values) for each in inputs], (-1, count)).T
            stakes, legal = np.ones(count), np.zeros((count, 0), bool)
            if values is not None:
                own = self._by_choice(values.astype(float), number)
                stakes = own.max(1) - own.mean(1, where=own > -np.inf)
                legal = own > -np.inf if self._mask and self._mask.is_by_part else legal
            found.append(tree.Lesson(columns, states.actions[:, number], stakes.clip(0), legal))
        return found

    def _by_choice(self, values: np.ndarray, part: int) -> np.ndarray:
        """The best that each choice of that part can give."""
        *before, count = (each.choices for each in self._parts[: part + 1])
        if self._env.task.actions.form == "branched":
            return values[:, sum(before) : sum(before) + count]
        return values.reshape(len(values), math.prod(before), count, -1).max((1, 3))


def _returns(played: Sequence[Episode]) -> np.ndarray:
    return np.array([episode.score for episode in played])


def _is_as_good(returns: np.ndarray, best: np.ndarray) -> bool:
    """Within one standard error, as trees are usually pruned."""
    losses = best - returns
    return bool(losses.mean() <= losses.std() / math.sqrt(len(losses)))
