"""docs/compiler.md lists torch's functions by name. torch's own samples check that list."""

import re

import numpy as np
import pytest
import torch
from against_torch import compile_function
from helpers import ROOT
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from per_dqn.fused import NotFusable

pytestmark = [pytest.mark.learning, pytest.mark.filterwarnings("ignore")]

SEED = 42  # The one that torch sets itself, around an operator that draws noise.
DTYPES = torch.float32, torch.int64, torch.uint8, torch.bool
INTERNAL_OR_ALIAS = re.compile(
    r"^(_|native_|unsafe_|resolve_|resize|as_strided|jiterator|scalar_tensor|conj_)"
    r"|empty|\.|(_copy|_backward|_nd|_sizes)$"
)


def listed():
    """Each name, and whether the page says that it is compiled only with some arguments."""
    page = (ROOT / "docs/compiler.md").read_text("utf-8")
    table = page.split("| Kind | Functions |")[1].split("\n\n")[0]
    return {name: bool(star) for name, star in re.findall(r"`([\w.]+)`(\\\*)?", table)}


def infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return [(info.name.removeprefix("nn.functional."), info) for info in op_db]


def outcome(info, sample):
    """True if it is compiled and agrees, with its gradients; False if it is refused; else None."""
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            given[place] = tensor.requires_grad_(leaves[place].requires_grad)
        first, args, kwargs = tree_unflatten(given, spec)
        results = [x for x in tree_leaves(info.op(first, *args, **kwargs)) if torch.is_tensor(x)]
        slopes = [x for x in results if x.requires_grad]
        wanted = [x for x in tensors if x.requires_grad]
        if slopes and wanted:
            total = sum((x.flatten() * torch.arange(x.numel()).cos()).sum() for x in slopes)
            results += torch.autograd.grad(total, wanted, allow_unused=True)
        return torch.cat([x.flatten().float() for x in results if x is not None])

    try:
        arrays = [leaves[place].detach().numpy().copy() for place in places]
        torch.manual_seed(SEED)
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
    torch.manual_seed(SEED)
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(run(*arrays), expected, 1e-3, 1e-5 * (size + 1), err_msg=str(sample))
    return True


def outcomes(info, dtypes):
    for dtype in dtypes:
        slopes = dtype.is_floating_point and info.supports_autograd
        for sample in info.sample_inputs("cpu", dtype, requires_grad=slopes):
            yield outcome(info, sample)


def types_of(info):
    return [dtype for dtype in DTYPES if dtype in info.supported_dtypes("cpu")]


@pytest.mark.parametrize(("name", "in_part"), listed().items())
def test_a_listed_function_is_compiled_and_agrees_with_torch(name, in_part):
    usual = set()  # With floats, where it takes them.
    for info in (info for own, info in infos() if own == name):
        usual |= set(outcomes(info, types_of(info)[:1]))
        list(outcomes(info, types_of(info)[1:]))
    assert True in usual or name == "adaptive_avg_pool2d"  # No sample pools to one cell.
    assert (False in usual) == in_part


def test_no_other_function_is_compiled():
    others = [(name, info) for name, info in infos() if name not in listed()]
    public = [(name, info) for name, info in others if not INTERNAL_OR_ALIAS.search(name)]
    assert len(public) > 100
    assert [name for name, info in public if any(outcomes(info, types_of(info)[:1]))] == []
