"""The model against `policy.act`, which reads observations and masks by other code, in NumPy."""

import contextlib
import copy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import ROOT, train
from tasks import DIALS
from torch import nn
from toys import OBSERVATIONS

from per_dqn import load_policy
from per_dqn.envs.spaces import leaf_values, leaves
from per_dqn.errors import NonFiniteError
from per_dqn.inference.export import export
from per_dqn.inference.graph import Graph

pytestmark = pytest.mark.extras

ODD = {"f": [np.nan, np.inf, -np.inf, 1e300, 0.5, 99], "i": [-3, -1, 2, 3, 300], "u": [2], "b": []}


class Sampled(gym.Env):
    """Random observations, with every action legal in `info`."""

    def __init__(self, observed, acted=None, masked=False):
        self.observation_space = copy.deepcopy(observed)
        self.action_space = acted or spaces.Discrete(3, start=5)
        self._info = {"action_mask": self.all_legal()} if masked else {}

    def all_legal(self):
        if isinstance(self.action_space, spaces.Discrete):
            return np.ones(self.action_space.n, bool)
        return tuple(np.ones(count, bool) for count in self.action_space.nvec)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), dict(self._info)

    def step(self, action):
        return (
            self.observation_space.sample(),
            float(np.sum(action)),
            False,
            False,
            dict(self._info),
        )


def assembled(space, values):
    if isinstance(space, spaces.Dict):
        return {key: assembled(part, values) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assembled(part, values) for part in space)
    return next(values)


def rough_batch(space):
    """A batch for each leaf. After 30 ordinary rows, each has one odd number in one leaf."""
    space.seed(0)
    odd = [(n, value) for n, leaf in enumerate(leaves(space)) for value in ODD[leaf.dtype.kind]]
    rows = [leaf_values(space, space.sample()) for _ in range(30 + len(odd))]
    parts = list(map(np.array, zip(*rows, strict=True)))
    for row, (place, value) in enumerate(odd, 30):
        with np.errstate(over="ignore"):
            parts[place].reshape(len(rows), -1)[row, -1] = np.array(value).astype(
                parts[place].dtype
            )
    return parts


def in_torch(policy):
    """The same graph, without the seconds that an export takes."""
    graph = Graph(policy)

    @torch.no_grad()
    def run(inputs):
        outputs = graph(list(map(torch.from_numpy, inputs)))
        return {name: each.numpy() for name, each in zip(graph.outputs, outputs, strict=True)}

    return run


def in_onnx(run):
    names = export(run, "policy.onnx", "last")
    session = onnxruntime.InferenceSession("policy.onnx")
    outputs = [each.name for each in session.get_outputs()]
    assert [each.name for each in session.get_inputs()] == names

    def model(inputs):
        found = session.run(None, dict(zip(names, inputs, strict=True)))
        return dict(zip(outputs, found, strict=True))

    return names, model


def agree(policy, model, parts, masks=None, *memory):
    """Holds each row of one batch to `act` and `q_values`, and returns the outputs."""
    found = model([*parts, *memory, *([] if masks is None else [masks])])
    for row, values in enumerate(zip(*parts, strict=True)):
        obs, action = assembled(policy.observation_space, iter(values)), None
        policy.reset()
        with contextlib.suppress(ValueError, NonFiniteError), np.errstate(over="ignore"):
            action = policy.act(obs, None if masks is None else masks[row])
        assert found["valid"][row] == (action is not None), obs
        assert found["action"][row, ...] in policy.action_space
        if action is not None:
            np.testing.assert_allclose(found["action"][row], action, atol=1e-5)
        if "q_values" in found:
            policy.reset()
            expected = np.nan if action is None else policy.q_values(obs)
            np.testing.assert_allclose(found["q_values"][row], expected, rtol=1e-4, atol=1e-4)
    assert found["valid"].any()
    return found


SPACES = {name: space for name, space in OBSERVATIONS.items() if name != "sequence"} | {
    "wide_image": spaces.Box(0, 255, (8, 8, 3), np.int64),
    "far": spaces.Box(1e9, 1e9 + 9, (2,), np.float64),
    "scalar": spaces.Box(0, 1, ()),
    "images": spaces.Tuple([spaces.Box(0, 1, (8, 8, 2), np.float64), OBSERVATIONS["grey"]]),
}


@pytest.mark.parametrize(("index", "name"), list(enumerate(SPACES)))
def test_a_row_is_valid_just_where_act_answers(index, name):
    acted = spaces.Box(1, 4, (2,)) if index % 3 == 0 else None
    job = f"steps=55 preprocess.frame_stack={1 + index % 2}"
    policy = load_policy(train(job, env=lambda: Sampled(SPACES[name], acted)))
    found = agree(policy, in_torch(policy), rough_batch(policy.observation_space))
    assert ("q_values" in found) == (acted is None)


@pytest.mark.parametrize(
    ("counts", "mask", "stack"),
    [
        (None, spaces.Box(0, 1, (3,), np.int8), 2),
        ([2, 3], spaces.MultiBinary(5), 1),
        ([2, 3], spaces.MultiBinary([2, 3]), 2),
        ([3, 3], spaces.MultiBinary([2, 3]), 1),
        ([2, 2], spaces.Tuple([spaces.MultiBinary(2)] * 2), 2),
    ],
    ids=["plain", "joined", "grid", "rows", "tuple"],
)
def test_a_mask_in_the_observation_needs_no_other_input(counts, mask, stack):
    observed = spaces.Dict({"a": OBSERVATIONS["tuple"], "action_mask": mask})
    acted = counts and spaces.MultiDiscrete(counts, start=[1, -1])
    job = f"steps=1 preprocess.frame_stack={stack}"
    policy = load_policy(train(job, env=lambda: Sampled(observed, acted, masked=True)))
    agree(policy, in_torch(policy), rough_batch(policy.observation_space))


def test_branches_obey_a_mask_for_each_part():
    run = train("env=tasks:Dials-v0 +env_kwargs.masked=true agent.branches=true steps=60")
    policy, masks = load_policy(run, "last"), np.random.default_rng(0).random((40, 9)) < 0.6
    found = agree(policy, in_onnx(run)[1], [np.linspace(-1, 1, 40, dtype="f4")[:, None]], masks)
    assert found["action"].dtype == np.int32
    assert (found["valid"] != masks.any(1)).any()
    metadata = onnxruntime.InferenceSession("policy.onnx").get_modelmeta().custom_metadata_map
    assert metadata["choices"] == "[[1, 2], [-2, -1, 0, 1], [0, 1, 2]]"

    observed = spaces.Dict({"action_mask": spaces.MultiBinary(9)})
    run = train("steps=1 agent.branches=true", env=lambda: Sampled(observed, DIALS["three"], True))
    agree(policy := load_policy(run), in_torch(policy), rough_batch(observed))


@pytest.mark.parametrize("job", ["agent=sac", "agent=dqn", "agent=dqn agent.branches=true"])
@pytest.mark.parametrize("dials", ["levels", "one"])
def test_whole_numbers_come_in_the_spaces_own_type_and_shape(dials, job):
    run = train(f"env=tasks:Dials-v0 +env_kwargs.dials={dials} steps=60 {job}")
    policy, space = load_policy(run, "last"), DIALS[dials]
    model = in_onnx(run)[1] if (dials, job) == ("levels", "agent=sac") else in_torch(policy)
    found = agree(policy, model, rough_batch(policy.observation_space))["action"]
    assert (found.dtype, found.shape[1:]) == (space.dtype, space.shape)


def test_a_key_that_act_cannot_read_as_a_mask_leaves_the_mask_an_input():
    observed = spaces.Dict({"action_mask": spaces.MultiBinary(7)})
    policy = load_policy(train("steps=1", env=lambda: Sampled(observed, masked=True)))
    assert list(Graph(policy).extras) == ["mask"]


def test_each_key_is_an_input_and_a_bad_row_spoils_no_other():
    box = spaces.Box(-1, 1, (2,))
    parts = {
        "speed in km/h, ü": spaces.Box(1e9, 1e9 + 9, (2,), np.float64),
        "camera": OBSERVATIONS["float_image"],
        "arm": spaces.Dict({"joints": OBSERVATIONS["tuple"]}),
        "linear": OBSERVATIONS["multi_discrete"],  # The exporter's name for a layer's output.
        "state": spaces.MultiBinary(2),
        "obs.state": spaces.Box(0, 9, (1,), np.uint16),
        "mask": spaces.Box(0, 1, (2,), bool),
        "valid": box,
        "": box,
    }
    observed = spaces.Dict(list(parts.items()))
    job = "memory=true recurrent.size=8 recurrent.length=8 recurrent.burn_in=1 steps=60"
    run = train(job, env=lambda: Sampled(observed, masked=True))
    (names, model), policy = in_onnx(run), load_policy(run, "last")
    assert names == [
        *("speed in km/h, ü", "camera", "arm.joints.0", "arm.joints.1", "linear", "obs.obs.state"),
        *("obs.state", "obs.mask", "obs.valid", "obs.", "state", "reward", "mask"),
    ]
    batch = rough_batch(observed)
    count = len(batch[0])
    masks = np.random.default_rng(0).random((count, 3)) < 0.5
    masks[:4], masks[4], masks[30:] = True, False, True
    zeros, unpaid = np.zeros((count, 8 + 3), np.float32), np.full(count, np.nan, np.float32)
    first = agree(policy, model, batch, masks, zeros, unpaid)
    assert list(first) == ["action", "valid", "q_values", "next_state"]
    assert first["next_state"].any(1).tolist() == first["valid"].tolist()

    state, rewards = first["next_state"][:4], np.float32([2, np.nan, np.inf, 2])
    state[3, 0] = np.inf
    second = model([*(part[:4] for part in batch), state, rewards, masks[:4]])
    assert second["valid"].tolist() == [True, False, False, False]
    assert second["next_state"][1:].tolist() == state[1:].tolist()
    obs = assembled(observed, (part[0] for part in batch))
    policy.reset()
    policy.act(obs, masks[0])
    assert second["q_values"][0] == pytest.approx(policy.q_values(obs, reward=2), rel=1e-4)
    with pytest.raises(ValueError, match="finite number"):
        policy.act(obs, masks[0], reward=1e300)


@pytest.mark.parametrize(
    "job",
    [
        "env=FrozenLake-v1 agent=rainbow",
        "env=MinAtar/Breakout-v0 network.dueling=true steps=80",
        "env=toys:Spaces-v0 +env_kwargs.obs=dict +env_kwargs.action=box steps=80",
    ],
)
def test_onnx_runtime_gives_the_same_answers(job):
    run = train(job)
    policy, (_, model) = load_policy(run, "last"), in_onnx(run)
    batch = rough_batch(policy.observation_space)
    agree(policy, model, batch)
    agree(policy, model, [part[:1] for part in batch])


class Countdown(gym.Env):
    """Five steps, which pay 1,000 and the action."""

    observation_space, action_space = spaces.Box(0, 5, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self._left = 5
        return np.float32([5]), {}

    def step(self, action):
        self._left -= 1
        return np.float32([self._left]), 1000.0 + action, not self._left, False, {}


def test_q_values_are_in_the_tasks_units():
    run = train("agent.gamma=0.9 train.learning_starts=200", env=Countdown)
    left = np.float32([[1], [2], [5], [np.nan]])
    found = agree(load_policy(run, "last"), in_onnx(run)[1], [left])
    expected = np.array([1000, 1900, 4095.1, np.nan])[:, None].repeat(2, 1)
    np.testing.assert_allclose(found["q_values"], expected, rtol=0.01)


class Lookup(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.table = nn.Embedding(5, outputs)

    def forward(self, obs):
        return self.table(obs[:, 0].long()) * (1 + obs[:, 1:2].square())


def test_a_users_network_gets_no_nan_and_its_overflow_is_not_valid():
    observed, acted = spaces.Box(0, 4, (2,)), spaces.Box(1, 4, (2,))
    job = f"steps=1 normalize.observations=false network._target_={__name__}.Lookup"
    run = train(job, env=lambda: Sampled(observed, acted))
    policy = load_policy(run, "last")
    policy.greedy.network.table.weight.data[0] = 0  # Times infinity, this is NaN.
    found = in_torch(policy)([np.float32([[1, 1], [np.nan, 1], [0, 1e30]])])
    assert found["valid"].tolist() == [True, False, False]
    assert all(action in acted for action in found["action"])


@pytest.mark.parametrize(
    "run",
    sorted(path.parent for path in ROOT.glob("tests/fixtures/*/*/config.yaml")),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_stored_runs_give_the_same_answers(run):
    policy = load_policy(run, "last")
    batch, extras = rough_batch(policy.observation_space), Graph(policy).extras
    extras = {name: np.array([row] * len(batch[0])) for name, row in extras.items()}
    agree(policy, in_torch(policy), batch, extras.pop("mask", None), *extras.values())
