"""What is stored in a secret's place: `<hidden-KEY-DIGEST>`, or with no key at hand, `<hidden>`.

The digest is keyed, so that a reader of the run can't try out guesses. KEY tells whose key it was.
"""

import fnmatch
import glob
import hmac
import os
import re
from collections.abc import Iterable
from typing import Any

import platformdirs
from filelock import FileLock

from per_dqn.secrets.detect import STAND_IN, names_credential

HIDDEN = "<hidden>"
REFERENCE = "${oc.env:"
_MARK = re.compile(r"<hidden(?:-([\da-f]{6})-[\da-f]{10})?>")


def users_key(create: bool) -> bytes:
    """It never leaves the user's data folder. Without one, this raises OSError or RuntimeError."""
    path = platformdirs.user_data_path("per-dqn", appauthor=False) / "signing.key"
    if not path.is_absolute():  # Newer versions of platformdirs raise this themselves.
        raise RuntimeError("this user has no home")
    if create and not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # A sweep's jobs start together.
            if not path.exists():
                with (new := path.with_suffix(".new")).open("wb", buffering=0) as file:
                    file.write(os.urandom(32))
                    os.fsync(file.fileno())
                new.replace(path)
    return path.read_bytes()


def mark(secret: str) -> str:
    try:
        key = users_key(create=True)
    except (OSError, RuntimeError):
        return HIDDEN
    owner = hmac.digest(key, b"owner", "sha256")
    digest = hmac.digest(key, b"secret " + secret.encode(errors="backslashreplace"), "sha256")
    return f"<hidden-{owner[:3].hex()}-{digest[:5].hex()}>"


def is_hidden(value: Any) -> bool:
    """Whether any part of it is."""
    return bool(_MARK.search(repr(value)))


def are_comparable(values: Iterable[Any]) -> bool:
    """Whether equal marks among them mean equal secrets, and different marks different ones."""
    owners = set(_MARK.findall(repr(list(values))))
    return len(owners) < 2 and "" not in owners


def may_be_equal(one: Any, other: Any, key: str = "") -> bool:
    """For two hidden forms of a setting: False only if it is known to have changed.

    A credential may be renewed, and any secret may give way to a reference, whose value is free.
    """
    if one == other or not is_hidden([one, other]):
        return bool(one == other)
    if isinstance(one, dict) and isinstance(other, dict):
        pairs = [(one[name], other.get(name), f"{key}.{name}") for name in one]
        return one.keys() == other.keys() and all(may_be_equal(*pair) for pair in pairs)
    if isinstance(one, list) and isinstance(other, list):
        same_length = len(one) == len(other)
        return same_length and all(map(may_be_equal, one, other, [key] * len(one)))
    if any(map(names_credential, key.split("."))):
        return True
    unknown = r"\$\{oc\.env:[^}]*\}" if are_comparable([one, other]) else STAND_IN
    return any(
        fnmatch.fnmatchcase(text, "*".join(map(glob.escape, re.split(unknown, pattern))))
        for text, pattern in [(str(one), str(other)), (str(other), str(one))]
    )
