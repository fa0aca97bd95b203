"""A device that computes on the CPU, and refuses what a GPU would: mixing its tensors with the
host's, and float64, which Apple's has none of. Registering it changes torch for the whole process.
"""

import collections

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
DEVICE = torch.device("pretend", 0)
crossings = collections.Counter()
aten = torch.ops.aten


class Pretend(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        assert host.dtype != torch.float64, "float64 on the device"
        geometry = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        with torch.inference_mode(host.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, host.shape, dtype=host.dtype, device=DEVICE, **geometry
            )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"Pretend({self.host})"

    def __deepcopy__(self, memo):
        copy = Pretend(self.host.clone()).requires_grad_(self.requires_grad)
        return (
            torch.nn.Parameter(copy, copy.requires_grad)
            if isinstance(self, torch.nn.Parameter)
            else copy
        )

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        mixed = any(not isinstance(each, cls) and each.ndim for each in given)
        leaves = torch.device(kwargs.get("device") or DEVICE).type == "cpu"
        if operation is aten.copy_.default and mixed:
            crossings["up" if isinstance(args[0], cls) else "down"] += 1
        elif leaves or operation is aten._local_scalar_dense.default:
            crossings["down"] += 1
        else:
            assert not mixed, f"{operation} mixes the host's tensors with the device's"
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map(lambda x: x.host if isinstance(x, cls) else x, (args, kwargs))
        result = operation(*args, **kwargs)
        same = {id(each.host if isinstance(each, cls) else each): each for each in given}

        def wrap(x):
            if leaves or not isinstance(x, torch.Tensor):
                return x
            is_changed = operation._schema.is_mutable and id(x) in same
            return same[id(x)] if is_changed else cls(x)

        return tree_map(wrap, result)


def _made_on_the_host(operation):
    return lambda *args, **kwargs: Pretend(operation(*args, **kwargs | {"device": "cpu"}))


_library = torch.library.Library("aten", "IMPL")
for _operation in aten.empty.memory_format, aten.empty_strided.default, aten.randn.default:
    _library.impl(_operation, _made_on_the_host(_operation), "PrivateUse1")


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=...)` goes around the subclass."""
    crossings["up"] += 1
    target.host.copy_(source)
    return target


_library.impl("_copy_from", _copy_from, "PrivateUse1")
