"""Tells whether the Python that `step.py` stands in for is still what it was written against.

After any edit or patch to it, the loop runs as it is written. Once `step.py` has followed an edit,
renew its entry here from what `digest` returns.
"""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from per_dqn.agents.learner import Learner
from per_dqn.replay import buffer, schemes, sum_tree
from per_dqn.replay.bit_storage import BitStorage
from per_dqn.replay.storage import Storage

KNOWN = {
    "Trainer.learn": "7a03b067",
    "Learner.update": "474d6372",
    "PrioritizedReplayBuffer.sample": "77c41c8a",
    "PrioritizedReplayBuffer.update_priorities": "5916aa81",
    "PrioritizedReplayBuffer._resolve": "1a161a93",
    "Proportional.draw": "dce398f9",
    "Proportional.probabilities": "92684f93",
    "Proportional.update": "87227df4",
    "Storage.get": "14569ef3",
    "buffer._keep_live": "02ffe1ca",
    "BitStorage.get": "ee6f418b",
    "BitStorage._unpack": "3ab23600",
    "SumTree.find": "095b3587",
    "SumTree.shares": "d540e812",
    "SumTree.set": "1db8ff79",
    "Uniform.draw": "1ea964d4",
    "Uniform.probabilities": "a95e5085",
    "Uniform.update": "92dec360",
}
# These are compiled into the step, and so follow edits, but not patches.
_KERNELS = {
    buffer: ["stratify", "weigh"],
    schemes: ["fill_masses"],
    sum_tree: ["find_slots", "fill_shares", "set_masses"],
}


def edited(learn: Callable[..., None], replay: Any, learner: Learner) -> Iterator[str]:
    """The names of the functions on `learn`'s way that differ."""
    for name, function in on_the_way(learn, replay, learner).items():
        if digest(function) != KNOWN.get(name):
            yield name
    for module, names in _KERNELS.items():
        for name in names:
            kernel = getattr(module, name)
            if not hasattr(kernel, "py_func") or kernel.__module__ != module.__name__:
                yield name


def on_the_way(learn: Callable[..., None], replay: Any, learner: Learner) -> dict[str, Any]:
    scheme, storage = replay.scheme, replay._storage
    kind = "Uniform" if type(scheme) is schemes.Uniform else "Proportional"
    owners = [
        ("Learner", learner, ["update"]),
        ("PrioritizedReplayBuffer", replay, ["sample", "update_priorities", "_resolve"]),
        (kind, scheme, ["draw", "probabilities", "update"]),
        ("Storage", Storage, ["get"]),
        ("buffer", buffer, ["_keep_live"]),
    ]
    owners.append(
        ("BitStorage", storage, ["get", "_unpack"])
        if type(storage) is BitStorage
        else ("Storage", storage, ["get"])
    )
    if kind != "Uniform":
        owners.append(("SumTree", scheme._tree, ["find", "shares", "set"]))
    found = {f"{at}.{name}": getattr(owner, name) for at, owner, names in owners for name in names}
    return {"Trainer.learn": learn, **found}


def digest(function: Any) -> str | None:
    """Of its source, apart from comments. None if it has no source."""
    try:
        source = inspect.getsource(function.__code__)
    except (AttributeError, OSError, TypeError):
        return None
    return hashlib.sha256(re.sub(r"\s*#.*", "", source).encode()).hexdigest()[:8]
