"""A whole run against the paper's Algorithm 1, written out with the bare buffer."""

import numpy as np
import pytest
from helpers import TINY, UNSCALED, built, final_state, settings_for, train

from per_dqn.config.streams import Stream
from per_dqn.replay import PrioritizedReplayBuffer, Proportional


def test_a_run_is_the_papers_loop():
    job = (
        f"{UNSCALED} replay=proportional alpha=0.9 beta=0.2 beta_end=0.8 replay.eps=0.01 "
        "agent.lr=0.01 agent.lr_end=0.004 train.every=3 train.updates=2 "
        "train.learning_starts=51 steps=150"
    )
    settings = settings_for(f"{TINY} {job}")
    buffer = PrioritizedReplayBuffer(200, Proportional(0.9, 0.01), Stream.REPLAY.seed(settings))
    with built(settings) as run:
        learner, collector = run.trainer.learner, run.trainer.collector
        for step in range(1, 151):
            collector.step(step)
            if len(new := np.arange(buffer.added, run.trainer.replay.added)):
                buffer.extend(*tuple(run.trainer.replay.get(new))[:5])
            for _ in range(2 if step > 51 and step % 3 == 0 else 0):
                batch = buffer.sample(8, beta=0.2 + 0.6 * step / 150)
                errors = learner.update(batch, 0.01 - 0.006 * step / 150)
                buffer.update_priorities(batch.ids, errors)

    stored = final_state(train(job).run_dir)
    assert stored["learner"]["updates"] == 66
    for name, weights in learner.networks.named_parameters():
        found = np.frombuffer(stored["learner"]["networks"][name][2], np.float32)
        assert found == pytest.approx(weights.detach().ravel().numpy(), abs=1e-5), name
