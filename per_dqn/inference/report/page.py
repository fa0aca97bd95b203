"""Gathers what the report shows while the episodes are played, and writes it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from per_dqn.agents.exploration import Act
from per_dqn.analysis.style import render
from per_dqn.config.settings import AUTO, Settings
from per_dqn.envs.episodes import Episodes
from per_dqn.envs.task import Task
from per_dqn.inference.policy import Policy
from per_dqn.inference.recurrent import RecurrentPolicy
from per_dqn.inference.report import figures, maps
from per_dqn.inference.report.imitation import Imitation, Play
from per_dqn.inference.report.infos import MOST_KEYS, Infos, Row
from per_dqn.inference.report.names import (
    MOST_NUMBERS,
    Features,
    Names,
    as_text,
    numbers_of,
    parts_of,
)
from per_dqn.inference.report.steps import Sample, Traces, watched
from per_dqn.inference.report.table import line_of, line_of_returns
from per_dqn.inference.results import Evaluation, Score, Tree, verdict
from per_dqn.run.outputs import Name, check_output, output_file
from per_dqn.secrets import scrub
from per_dqn.training.evaluation import Watch, cut_note

_TRACED = range(20)  # The episodes among which the typical one is found.
_MOST_PARTS = 32  # That get a tree each.
_MAPS, _TRACED_FEATURES, _TRACED_PARTS, _LISTED = 6, 4, 3, 10


class Report:
    def __init__(self, name: Name, run_dir: Name, force: bool) -> None:
        # The environment may change the current folder.
        self.path, self._force = check_output(name, run_dir, force).absolute(), force
        self._run_dir = Path(run_dir).expanduser().resolve()
        self._infos, self._trees_states = Infos(), Sample()
        self._traces: dict[str, Traces] = {}
        self._imitation: Imitation | None = None
        self._tree: dict[str, Any] | None = None

    def begin(
        self,
        policy: Policy,
        task: Task,
        settings: Settings,
        feature_names: Names | None,
        action_names: Sequence[str] | None,
    ) -> None:
        """`task` is the policy's own as this environment has it. Only a log's may differ."""
        self._policy, self._task = policy, task
        frames, learned = settings.preprocess.frame_stack, policy.task
        self._features = Features(task, frames, feature_names, learned.observations.space)
        logged = settings.columns.action
        columns = [] if logged == AUTO else [logged] if isinstance(logged, str) else logged
        self._parts = parts_of(task, action_names, learned.actions.space, columns)

    def watching(self, player: str, env: Episodes, act: Act) -> tuple[Act, Watch]:
        """The policy plays first. It is traced beside the rule, or else the constant action."""
        observers = [self._infos.observer(player, env)]
        if player == "tree":
            observers.append(self._trees_states)
        elif len(self._traces) < 2 and player != "random":
            self._traces[player] = Traces(set(self._traces.get("policy", _TRACED)))
            observers.append(self._traces[player])
        return watched(env, self._features, act, *observers)

    def imitate(
        self, env: Episodes, play: Play, seeds: Sequence[int], score: Callable[[str, Act], Score]
    ) -> Tree | None:
        """Fits on `seeds`, and then measures by `score`, which plays the policy's episodes."""
        if self._obstacle:
            return None
        found = Imitation(self._policy, self._features, self._parts, env, play, seeds)
        self._imitation = found
        if len(self._parts) > _MOST_PARTS:
            return None
        text, leaves = found.best_program()
        measured = score("tree", found.rule(text))
        own = self._trees_states.states()
        gaps = abs(found.relabelled(own).actions - own.actions)
        self._tree = {
            "text": scrub(text, by_looks=False),  # A Dict's keys stand in it as they are.
            "leaves": leaves,
            "agreement": (gaps == 0).mean(),
            "gaps": list(zip(self._parts, gaps.mean(0), strict=True))[:_LISTED],
        }
        return Tree(self._tree["text"], measured)

    def write(self, result: Evaluation, changed: Sequence[str]) -> None:
        """`changed` names what the caller has changed about the environment."""
        everyone = {"policy": result.policy, "tree": result.tree and result.tree.score}
        everyone |= result.baselines
        order = "policy", "rule", "tree", "constant", "random"
        scores = {name: score for name in order if (score := everyone.get(name))}
        _, rival = self._traces
        constant = numbers_of(self._task, result.constant_action)
        always = ", ".join(
            part.label(x) for part, x in zip(self._parts[:4], constant, strict=False)
        )
        labels = {
            "policy": "The policy",
            "rule": "Your rule",
            "tree": "The tree",
            "constant": f"Always {always}{', …' * (len(constant) > 4)}",
            "random": "Random play",
        }
        played = {name: score.played for name, score in scores.items()}
        lengths = {name: [float(x.length) for x in own] for name, own in played.items()}
        rows = list(self._infos.rows(played))
        if np.ptp(list(lengths.values())):
            rows.insert(0, Row("Steps", "the episode's length", True, lengths))
        page = render(
            "policy_report.html",
            env=as_text(result.env),
            changed=list(map(as_text, changed)),
            run=as_text(self._run_dir.name),
            step=self._policy.step,
            episodes=len(result.policy.played),
            labels=labels,
            rival=rival,
            returns=line_of_returns(scores),
            verdict=lambda lead: verdict(lead._replace(allows_for=None)),
            lines=[line_of(row, scores) for row in rows],
            infos=self._infos,
            cuts={name: note for name, own in played.items() if (note := cut_note(own))},
            obstacle=self._obstacle,
            masked=self._task.masked,
            stacked=self._features.frames > 1,
            parts=self._parts,
            fitted_on=self._imitation and len(self._imitation.seeds),
            maps=self._imitation and self._maps(self._imitation),
            traces=self._traces_beside(rival, scores, labels),
            tree=self._tree,
            tree_lead=rival == "rule"
            and result.tree
            and result.tree.score.less(scores[rival]).finding,
            most={"keys": MOST_KEYS, "parts": _MOST_PARTS, "listed": _LISTED},
        )
        with output_file(self.path, self._run_dir, self._force) as scratch:
            scratch.write_text(page, "utf-8")

    @property
    def _obstacle(self) -> str | None:
        """Why the action can't be shown as a function of some features."""
        if self._features.has_images:
            return "the policy looks at pixels, which mean nothing one by one"
        if isinstance(self._policy, RecurrentPolicy):
            return "the policy has memory, so its action depends on more than the observation"
        if self._features.are_too_many:
            return f"the observation has more than {MOST_NUMBERS:,} numbers"
        return None

    def _maps(self, found: Imitation) -> dict[str, Any]:
        features, importance = self._features, found.importance
        drawn = [
            maps.action_map(self._policy, features, self._parts[i], i, over[:2], found.met)
            for i in range(len(self._parts))
            if (over := maps.ranked(importance[:, i])) and importance[:, :i].any(0).sum() < _MAPS
        ]
        ranking, held = maps.ranked(importance.mean(1)), maps.typical_state(found.met)[-1]
        rest = [i for i, each in enumerate(features) if i not in ranking and not each.is_mask]
        figure = drawn and figures.action_maps(drawn, features, found.met.masks is not None)
        return {
            "figure": figure and figures.svg_uri(figure),
            "drawn": len(drawn),
            "dotted": any(len(each.features) > 1 for each in drawn),
            "is_constant": not np.ptp(found.met.actions, 0).any(),
            "features": [
                (features[i].name, importance[i].mean(), features[i].label(held[i]))
                for i in [*ranking, *rest][:_LISTED]
            ],
            "count": len(ranking) + len(rest),
            "tried": maps.MOST_TRIED,
        }

    def _shown(self, policy: Score) -> dict[str, int]:
        """The episodes whose traces are drawn."""
        returns, kept = np.array(policy.values), sorted(self._traces["policy"])
        worst = min(kept, key=lambda episode: returns[episode])
        if not (others := [episode for episode in kept if episode != worst]):
            return {"The only episode": worst}
        typical = min(others, key=lambda episode: abs(returns[episode] - np.median(returns)))
        return {"A typical episode": typical, "The policy's worst": worst}

    def _traces_beside(
        self, rival: str, scores: Mapping[str, Score], labels: Mapping[str, str]
    ) -> dict[str, Any]:
        columns = {}
        for title, number in self._shown(scores["policy"]).items():
            ours, theirs = (
                figures.Played(self._traces[name][number], scores[name].played[number])
                for name in ("policy", rival)
            )
            returns = (scores["policy"].finding.number(x.episode.score) for x in (ours, theirs))
            heading = "{}: {} against {}".format(title, *returns)
            columns[heading] = {labels["policy"]: ours, labels[rival]: theirs}
        states = [step.state for step in ours.trace.steps + theirs.trace.steps]
        weights = (np.ptp(states, 0) > 0) * 1e-12  # Without importances, the first that vary.
        weights += self._imitation.importance[:, :_TRACED_PARTS].mean(1) if self._imitation else 0
        chosen = [i for i in maps.ranked(weights) if not self._features[i].is_mask]
        names = {i: self._features[i].name for i in chosen[:_TRACED_FEATURES]}
        figure = figures.traces(columns, names, dict(enumerate(self._parts[:_TRACED_PARTS])))
        strides = [each.trace.stride for column in columns.values() for each in column.values()]
        return {"figure": figures.svg_uri(figure), "stride": max(strides), "parts": _TRACED_PARTS}
