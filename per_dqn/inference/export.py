"""A policy as an ONNX model."""

import json
import logging
import os
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from per_dqn.envs.spaces import describe
from per_dqn.errors import SettingsError, import_extra
from per_dqn.guest.modes import own_torch
from per_dqn.inference.policy import Policy, load_policy
from per_dqn.run.outputs import check_output, output_file

OPSET = 18  # Pinned, so that a newer torch does not write what a deployed runtime can't read.


def export(
    run_dir: str | os.PathLike[str],
    output: str | os.PathLike[str],
    which: str = "best",
    *,
    force: bool = False,
    trust: bool = False,
) -> list[str]:
    """Inputs and the output `action` are batches, as `Policy` takes them. Returns the inputs."""
    if not os.fspath(output).lower().endswith(".onnx"):
        raise SettingsError(f"--output {output} must end in .onnx: ONNX is the only format")
    check_output(output, run_dir, force)
    for module in "onnx", "onnxscript":
        import_extra(module, "onnx", "exporting")
    policy = load_policy(run_dir, which, trust=trust)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # The warnings are the exporter's notes on its own internals.
    with own_torch(on_gpu=False), warnings.catch_warnings(action="ignore"):
        inputs = _example_inputs(policy)
        program = torch.onnx.export(
            policy,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["action", "next_state"] if "state" in inputs else ["action"],
            dynamic_shapes=tuple({0: "batch"} for _ in inputs),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with paths of the machine that exported.
    for key, value in _metadata(policy).items():
        # JSON has no infinity, so an open bound becomes the text "Infinity".
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str))
        model.metadata_props.add(key=key, value=text)
    with output_file(output, run_dir, force) as path:
        path.write_bytes(model.SerializeToString())
    return list(inputs)


def _example_inputs(policy: Policy) -> dict[str, torch.Tensor]:
    space = policy.observation_space
    example = space.sample()
    if isinstance(space, spaces.Tuple | spaces.Dict):
        far = any(reading.anchors for reading in policy.task.readings)
        example = np.asarray(spaces.flatten(space, example), np.float64 if far else np.float32)
    inputs = {"obs": torch.from_numpy(np.array([example, example])), **policy.memory_inputs(2)}
    if policy.task.masked:
        inputs["mask"] = torch.ones(2, policy.task.actions.size, dtype=torch.bool)
    return inputs


def _metadata(policy: Policy) -> dict[str, object]:
    """`actions` gives the action that each column of the mask stands for."""
    actions: Any = policy.task.actions
    metadata: dict[str, object] = {
        "observation_space": describe(policy.observation_space),
        "action_space": describe(policy.action_space),
    }
    if actions.kind == "discrete":
        metadata["actions"] = [actions.decode(number).tolist() for number in range(actions.size)]
    return metadata
