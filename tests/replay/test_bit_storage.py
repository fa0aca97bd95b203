import numpy as np

from per_dqn.replay import PrioritizedReplayBuffer
from per_dqn.replay.bit_storage import BitStorage

IMAGES = np.random.default_rng(0).integers(2, size=(1201, 3, 5, 5), dtype=np.uint8)


def test_images_come_back_whole_from_a_checkpoint():
    before = PrioritizedReplayBuffer(1500, storage=BitStorage())
    before.add(IMAGES[0], 0, 0.0, IMAGES[1], 0.0)
    before.extend(IMAGES[1:-1], [0] * 1199, [0.0] * 1199, IMAGES[2:], [0.0] * 1199)
    state = before.state_dict()
    after = PrioritizedReplayBuffer(1500, storage=BitStorage())
    after.load_state_dict(state)
    batch = after.get(np.arange(1200))
    np.testing.assert_array_equal(batch.obs, IMAGES[:-1], strict=True)
    np.testing.assert_array_equal(batch.next_obs, IMAGES[1:], strict=True)
    assert after.state_dict()["storage"]["blocks"]["obs"][0].shape == (1200, 10)
