"""Measures, asks the rules, and puts what is decided into effect. Nothing else does the last."""

import math
from typing import Any

import numpy as np

from per_dqn.adapt import calibration, features, noise, obstacles, rules
from per_dqn.adapt.decisions import Decisions, Ruling
from per_dqn.adapt.endings import Endings
from per_dqn.adapt.survey import Survey
from per_dqn.agents.control_variate import Phase
from per_dqn.agents.dqn import DQN
from per_dqn.agents.learner import Learner
from per_dqn.config import Settings
from per_dqn.config.settings import NO_ENV
from per_dqn.envs.actions import Parts
from per_dqn.networks.layers import ReLUOrSiLU
from per_dqn.networks.scaling import STEP_OFFSET
from per_dqn.replay import Batch, PrioritizedReplayBuffer

_FEWEST, _MOST = 250, 1000  # Transitions between fits.
_LEARNED = 0.1  # The sum of the updates' learning rates from which a network can follow a refit.
_UNBOUNDED = -math.inf, math.inf


class Adapter:
    """The loop calls `refit` when `due` transitions have been added."""

    def __init__(
        self, settings: Settings, learner: Learner, lengths: set[int], actors: int = 0
    ) -> None:
        self._settings, self._learner, self._scaling = settings, learner, learner.scaling
        self._observations: Any = learner.task.observations
        self._dqn = learner if isinstance(learner, DQN) else None
        self.decisions = Decisions(settings, isinstance(learner.task.actions, Parts))
        self.survey = Survey(settings, learner.task, lengths, actors)
        scales = self._scaling.scales_observations or settings.scales_values
        self.due: float = 1 if scales else math.inf
        self._wait: float = 0  # Transitions, from the first update to the first fit.
        self._feature_fit = calibration.FeatureFit()
        self._rewards_vary = not settings.scales_values  # Unmeasured, they are taken to.
        self._has_actors, self._way = actors > 0, 0
        may_be_finite = not self.decisions.is_refused("agent.finite_horizon")
        self._seeks_horizon = may_be_finite and not obstacles.to_finding_a_horizon(settings)
        may_be_a_race = not obstacles.to_lower_discount(settings)
        self.endings = Endings(may_be_a_race, settings.num_envs, self._review_endings)
        if self._dqn and self._dqn.guide:
            self._dqn.guide.witness = self.endings
        self._decide(0, *obstacles.rulings(settings, learner, self._has_actors))

    def refit(self, replay: PrioritizedReplayBuffer, step: int) -> None:
        added, seen, numeric = replay.added, self.survey.seen, self._observations.numeric
        if self._wait:
            self.due, self._wait = added + self._wait, 0
            return
        sample = self.survey.sample(replay) if len(numeric) else None
        if sample and self._scaling.scales_observations:
            self._fit_features(step, sample.obs, numeric)
        for new in self.survey.read(replay):  # A constant feature's first move may be in any.
            if self._scaling.scales_observations:
                constant = self._scaling.gain.cpu().numpy() == 0
                if constant.any():
                    self._fit_features(step, np.concatenate([new.obs, new.next_obs]), constant)
        doubled = added.bit_length() > seen.bit_length()  # What is slow to fit waits for that.
        if sample and self._seeks_horizon and (doubled or self.survey.lengths_differ):
            self._review_horizon(step, self.survey.timetable(replay, sample))
        if self._settings.scales_values:
            self._fit_values(step, replay, doubled)
        if sample:
            is_full = len(replay) >= min(replay.capacity, features.SAMPLE_SIZE)
            self._review_control_variate(step, sample, is_full)
        pause = min(max(added // 16, _FEWEST), _MOST, added, max(replay.capacity // 2, 1))
        self.due = added + pause

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state_dict() for name in _PARTS}
        return parts | {
            "due": self.due,
            "wait": self._wait,
            **self._feature_fit._asdict(),
            "rewards_vary": self._rewards_vary,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After the learner's."""
        for name in filter(state.get, _PARTS):
            getattr(self, name).load_state_dict(state[name])
        self.due, self._wait = state["due"], state["wait"]
        self._feature_fit = calibration.FeatureFit(state["slack"], state["inherited"])
        self._rewards_vary = state["rewards_vary"]
        self._way = self.endings.shortest_way
        self._enforce()

    def inherit(self, state: dict[str, Any]) -> None:
        """Go on from another run's findings, over a new buffer. Its weights are loaded already.

        A refit changes the policy, so the first waits for data, and for learning that can make up.
        """
        agent, train, scaling = self._settings.agent, self._settings.train, self._scaling
        pace = max(agent.lr, agent.lr_end or 0) * train.updates / train.every
        if self._settings.env != NO_ENV:  # A log's data are all there.
            self._wait = max(_MOST, _LEARNED / pace) if pace else math.inf
        self._feature_fit, self._rewards_vary = calibration.INHERITED, state["rewards_vary"]
        if state["survey"]:
            self.survey.load_state_dict(state["survey"] | {"seen": 0})
            self.survey.rewards.clipped = None
        if state["endings"] and self._settings.explore == "deep":
            self.endings.inherit(state["endings"])
        taken: dict[str, Any] = {}
        if scaling.scales_values:
            self._drop_what_is_refused()
            if scaling.undiscounted and self._discount().value == 1:
                taken["agent.gamma"] = 1.0
            else:
                self.survey.longest = math.inf
            on = {
                "agent.finite_horizon": len(scaling.timetable),
                "agent.bound_values": scaling.bounds.isfinite().any(),
                "normalize.center_rewards": scaling.value[STEP_OFFSET],
            }
            taken |= dict.fromkeys(filter(on.__getitem__, on), True)
            taken |= {"agent.random_steps": 0} if self._rewards_vary else {}
        variate = self._dqn and self._dqn.control_variate
        if variate and variate.phase == Phase.OFF and self.decisions.in_force["agent.remove_luck"]:
            variate.phase = Phase.UNTESTED  # This run is told to use it.
        if variate and variate.learns:
            taken["agent.n_step"] = 1
        if variate and variate.phase in (Phase.ON, Phase.OFF):
            taken["agent.remove_luck"] = variate.phase == Phase.ON
        if any(isinstance(x, ReLUOrSiLU) and x.smooth for x in self._learner.policy.modules()):
            taken["network.activation"] = "silu"
        reason = "the run that init_from names had come to that"
        self._decide(0, *(Ruling(key, value, reason) for key, value in taken.items()))
        self._review_endings(0)

    def keep_feature_scaling(self, inherited_transitions: int) -> None:
        """After `inherit`. Only a feature that was constant is still fitted, once it moves."""
        self._feature_fit = calibration.FeatureFit(math.inf, inherited=True)
        self.survey.seen = inherited_transitions  # The other run has measured them.

    def _drop_what_is_refused(self) -> None:
        """From an inherited scaling, which no refit will touch for a while."""
        scaling, is_refused = self._scaling, self.decisions.is_refused
        if is_refused("agent.bound_values") or obstacles.to_bounding_values(self._learner):
            calibration.assign(scaling.bounds, _UNBOUNDED)
        if is_refused("normalize.clip_rare_rewards"):
            calibration.assign(scaling.clipping[1:], _UNBOUNDED)
        if is_refused("normalize.center_rewards"):
            scaling.value[STEP_OFFSET] = 0
        if not self._seeks_horizon:
            scaling.set_timetable(None)

    def _decide(self, step: int, *rulings: Ruling | None) -> None:
        before = len(self.decisions.made)
        self.decisions.make(step, *rulings)
        if not step or len(self.decisions.made) > before:
            self._enforce()

    def _enforce(self) -> None:
        """Hand the values in force to the parts that they govern."""
        in_force, dqn, settings = self.decisions.in_force, self._dqn, self._settings
        gamma = in_force["agent.gamma"]
        stored_gamma = 1.0 if gamma == 1 else settings.agent.first_gamma
        self._learner.returns.set(
            min(in_force["agent.n_step"], settings.stored_steps), stored_gamma
        )
        self._learner.returns.end_at_time_limits(in_force["agent.finite_horizon"])
        if settings.scales_values:
            self._scaling.undiscounted.fill_(stored_gamma != settings.agent.first_gamma)
        if not dqn:
            return
        if "agent.random_steps" in self.decisions.left_to_auto:
            dqn.random_steps = 0 if self._rewards_vary else math.inf
        if dqn.advantage_learning:
            dqn.advantage_learning.is_on = in_force["agent.advantage_learning"]
        self._scaling.widened.mul_(in_force["agent.advantage_learning"])
        if dqn.guide:
            dqn.guide.seek_steps = in_force["agent.seek_steps"]
            dqn.guide.further_discount = gamma / stored_gamma if stored_gamma else 1.0

    def _fit_features(self, step: int, obs: np.ndarray, which: np.ndarray) -> None:
        rows, ignores = self._observations.rows(obs), self._settings.normalize.ignore_outliers
        outlier = calibration.fit_features(
            self._scaling, rows, which, self._feature_fit, bool(ignores)
        )
        self._decide(step, rules.outliers(outlier))

    def _fit_values(self, step: int, replay: PrioritizedReplayBuffer, doubled: bool) -> None:
        settings, scaling, survey = self._settings, self._scaling, self.survey
        rewards, in_force = survey.rewards, self.decisions.in_force
        length = len(scaling.timetable) or survey.only_length
        self._decide(step, self._discount())
        centers = in_force["normalize.center_rewards"]
        self._decide(step, rules.reward_centering(length, rewards.ends > 0, scaling.gamma, centers))

        fit = rewards.fit(
            in_force["normalize.center_rewards"], len(scaling.timetable) or survey.longest
        )
        self._decide(step, rules.reward_clipping(rewards.clipped))
        if length and (doubled or scaling.clock[0] != length or not scaling.value[STEP_OFFSET]):
            calibration.fit_clock(scaling, replay, self._observations, settings, length)
        bounds = calibration.fit_values(scaling, rewards, fit, settings.agent.actions == "discrete")
        if bounds and not obstacles.to_bounding_values(self._learner):
            self._decide(step, rules.value_bounds(*bounds))
        calibration.assign(
            scaling.bounds, (in_force["agent.bound_values"] and bounds) or _UNBOUNDED
        )

        varied_before, self._rewards_vary = self._rewards_vary, bounds is not None
        if not (self._has_actors or (varied_before and self._rewards_vary)):
            self.decisions.make(step, rules.random_play(self._rewards_vary, step, settings.horizon))
            self._enforce()

    def _review_horizon(self, step: int, timetable: np.ndarray | None) -> None:
        """A timetable is replaced only when it must be, since a change compiles anew."""
        known = self._scaling.timetable.cpu().numpy()
        if not len(known) and timetable is not None:
            self._scaling.set_timetable(timetable)
        elif len(known) and timetable is None and self.survey.refutes(known):
            self._scaling.set_timetable(None)
        is_on = self.decisions.in_force["agent.finite_horizon"]
        self._decide(step, rules.finite_horizon(len(self._scaling.timetable), is_on))

    def _discount(self) -> Ruling:
        survey, usual = self.survey, self._settings.agent.usual_gamma
        if self._settings.scales_values and (length := len(self._scaling.timetable)):
            return rules.discount(usual, length, False, 0)
        return rules.discount(usual, survey.longest, survey.states_recur, self.endings.shortest_way)

    def _review_endings(self, step: int) -> None:
        way = self.endings.shortest_way
        if self._dqn and self._dqn.advantage_learning:
            self._decide(step, rules.advantage_learning(self.endings.loops))
        if way != self._way:
            self._way = way
            self._decide(step, self._discount(), rules.seeking(way))

    def _review_control_variate(self, step: int, sample: Batch, is_full: bool) -> None:
        """A quick look spares a deterministic task the trial, and the trial one with idle noise."""
        variate, agent = self._dqn and self._dqn.control_variate, self._settings.agent
        if not variate:
            return
        forced = self.decisions.in_force["agent.remove_luck"]
        as_asked = Ruling("agent.n_step", 1, "a control variate needs one-step transitions")
        if variate.phase == Phase.UNTESTED:
            is_last_chance = forced and is_full and self._learner.returns.n == 1
            found = noise.look(variate, self._scaling, sample, self._observations, is_last_chance)
            if found:
                ruling = as_asked if forced else rules.control_variate_trial(*found)
                variate.phase = Phase.ON_TRIAL if ruling.value == 1 else Phase.OFF
                self._decide(step, ruling)
            elif is_full or not agent.cuts_returns:
                reason = "too few returns end after one step to test a control variate on"
                self._decide(
                    step, as_asked if forced else Ruling("agent.remove_luck", False, reason)
                )
        elif variate.phase == Phase.ON_TRIAL:
            (plain, corrected), updates = variate.errors.cpu().tolist(), int(variate.trial_updates)
            verdict = rules.control_variate(plain, corrected, updates)
            if (forced and updates >= rules.SHORTEST_TRIAL) or (verdict and verdict.value):
                variate.turn_on()
                reason = "a control variate needs smooth slopes"
                self._decide(step, verdict, Ruling("network.activation", "silu", reason))
            elif verdict:
                variate.phase = Phase.OFF
                reason = "the control variate's trial is over"
                self._decide(step, verdict, Ruling("agent.n_step", agent.usual_n_step, reason))


_PARTS = "decisions", "survey", "endings"
