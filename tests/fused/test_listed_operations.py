"""docs/compiler.md lists torch's functions by name. torch's own samples hold the list to account."""

import re
import warnings

import numpy as np
import pytest
import torch
from against_torch import compile_function
from helpers import ROOT
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from per_dqn.fused import NotFusable

pytestmark = pytest.mark.learning

DTYPES = torch.float32, torch.int64, torch.uint8, torch.bool


def listed():
    """Each name, and whether the page says that it is compiled only with some arguments."""
    section = (ROOT / "docs/compiler.md").read_text("utf-8").split("## What is compiled")[1]
    names = re.findall(r"`([\w.]+)`(\*?)", "".join(re.findall(r"^\|.*", section.split("\n## ")[0], re.M)))
    return {name: bool(star) for name, star in names}


def infos(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name.removeprefix("nn.functional.") == name]


def outcome(info, sample):
    """True if it is compiled and agrees, with its gradients; False if it is refused; else None."""
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    operation = getattr(info.op, "inner", info.op)

    def function(*tensors):
        given = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            given[place] = tensor.requires_grad_(leaves[place].requires_grad)
        first, args, kwargs = tree_unflatten(given, spec)
        results = [x for x in tree_leaves(operation(first, *args, **kwargs)) if torch.is_tensor(x)]
        slopes = [x for x in results if x.requires_grad]
        wanted = [x for x in tensors if x.requires_grad]
        if slopes and wanted:
            total = sum((x.flatten() * torch.arange(x.numel()).cos()).sum() for x in slopes)
            results += torch.autograd.grad(total, wanted, allow_unused=True)
        return torch.cat([x.flatten().float() for x in results if x is not None])

    try:
        arrays = [leaves[place].detach().numpy().copy() for place in places]
        torch.manual_seed(0)
        expected = function(*map(torch.tensor, arrays)).detach().numpy()
    except (RuntimeError, TypeError, ValueError):
        return None
    others = [x for x in leaves if isinstance(x, torch.dtype) and x not in (*DTYPES, torch.int32)]
    if others or not expected.size or not all(array.size for array in arrays):
        return None  # Other types are said to run on torch, and a network has no empty tensors.
    try:
        run = compile_function(function, arrays)
    except NotFusable:
        return False
    torch.manual_seed(0)
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(run(*arrays), expected, 1e-3, 1e-5 * (size + 1), err_msg=str(sample))
    return True


def outcomes(name, dtypes=DTYPES):
    found = {}
    for info in infos(name):
        for dtype in (each for each in dtypes if each in info.supported_dtypes("cpu")):
            slopes = dtype.is_floating_point and info.supports_autograd
            with warnings.catch_warnings(action="ignore"):
                for sample in info.sample_inputs("cpu", dtype, requires_grad=slopes):
                    found.setdefault(dtype, set()).add(outcome(info, sample))
    return found


@pytest.mark.parametrize(("name", "in_part"), listed().items())
def test_a_listed_function_is_compiled_and_agrees_with_torch(name, in_part):
    found = outcomes(name)
    usual = next(iter(found.values()))  # Of floats, where it takes them.
    assert True in usual
    assert (False in usual) == in_part
