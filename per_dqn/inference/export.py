"""A policy as an ONNX model."""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces

from per_dqn.errors import import_extra
from per_dqn.inference.policy import Policy
from per_dqn.run.archive import atomic_file


def export_onnx(policy: Policy, path: Path) -> list[str]:
    """Inputs and the output `action` are batches, as `Policy` takes them. Returns the inputs."""
    for module in "onnx", "onnxscript":
        import_extra(module, "onnx", "exporting")
    space = policy.observation_space
    example = space.sample()
    if isinstance(space, spaces.Tuple | spaces.Dict):
        example = np.asarray(spaces.flatten(space, example), np.float32)
    inputs = {"obs": torch.from_numpy(np.array([example, example]))}
    if policy.task.masked:
        inputs["mask"] = torch.ones(2, policy.task.actions.size, dtype=torch.bool)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # The exporter's notes on its own internals.
        program = torch.onnx.export(
            policy,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["action"],
            dynamic_shapes=tuple({0: "batch"} for _ in inputs),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with paths of the machine that exported.
    with atomic_file(path) as file:
        file.write(model.SerializeToString())
    return list(inputs)
