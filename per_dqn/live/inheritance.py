"""What a live run keeps of the run that `init_from` names, beyond its weights."""

import numpy as np

from per_dqn.analysis.stored_replay import StoredReplay
from per_dqn.errors import RunError
from per_dqn.job import parts
from per_dqn.live.safeguard import Safeguard
from per_dqn.replay.batch import FIELDS
from per_dqn.replay.fields import Provenance
from per_dqn.run.folder import RunFolder
from per_dqn.training.console import Console
from per_dqn.training.loop import Trainer

_ROWS_AT_A_TIME = 1000


def take(trainer: Trainer, safeguard: Safeguard, trust: bool, console: Console) -> None:
    """Fills the buffer, and hands over the starting policy: the one that `load_policy` gives."""
    source = trainer.settings.init_from
    assert source
    try:
        _fill(trainer, StoredReplay(source, trust))
        console.say(f"The buffer starts with {len(trainer.replay):,} transitions of init_from.")
    except RunError as error:
        console.say(f"The buffer starts empty: {error}.")
    trainer.adapter.keep_feature_scaling(trainer.replay.added)
    folder = RunFolder(source)
    policy = folder.read_policy("best" if folder.policy_file("best").exists() else "last")
    safeguard.starting_policy = {"step": 0, **{key: policy[key] for key in ("weights", "scaling")}}
    # Step 0 is that of a starting policy, to which a live run has gone back.
    if not policy["step"] or policy["step"] < folder.read_policy("last")["step"]:
        safeguard.rest(
            0,
            "the starting policy acts alone at first, since learning goes on from the last weights "
            "of init_from, which that run did not rank best",
        )


def _fill(trainer: Trainer, stored: StoredReplay) -> None:
    settings, replay, then = trainer.settings, trainer.replay, stored.settings
    if then.agent.first_gamma != settings.agent.first_gamma:
        raise RunError("the transitions of init_from have another agent.gamma")
    if then.preprocess.clip_rewards != settings.preprocess.clip_rewards:
        raise RunError("the transitions of init_from have another preprocess.clip_rewards")
    fields = [field.name for field in parts.build_fields(settings, trainer.learner.task)]
    if missing := set(fields) - {*stored.buffer.fields, Provenance.name}:
        raise RunError(f"the transitions of init_from lack the field {min(missing)}")
    rows = np.arange(len(stored.ids))[-replay.capacity :]
    for some in np.array_split(rows, -(-len(rows) // _ROWS_AT_A_TIME)):
        columns = {
            name: stored.column(name, some)
            if name in stored.buffer.fields
            else np.zeros((len(some), *Provenance.shape), Provenance.dtype)
            for name in (*FIELDS, *fields)
        }
        if Provenance.name in columns:
            columns[Provenance.name][:, 0] = 0  # They came before this run's first step.
        if not settings.memory:
            replay.extend(**columns)
            continue
        for row in zip(*columns.values(), strict=True):  # Sequences are linked step by step.
            replay.add(*row[: len(FIELDS)], **dict(zip(fields, row[len(FIELDS) :], strict=True)))
