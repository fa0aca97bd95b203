"""What counts as a secret, and the form in which settings may be written or printed."""

import re
from collections.abc import Callable
from typing import Any

HIDDEN = "<hidden>"
REFERENCE = "${oc.env:"
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|(api|access|secret|private|licen[cs]e)_?key)(?!.*(file|path|name)$)"
    r"|(secrets?|token|credentials?|authorization|cookies?|(^|_)(pwd|pass|auth|bearer))_?\d*$"
)
_KEY_NAME = re.compile(r"(key|sig|signature)$")  # A secret's, unless it holds a plain word.
_PLAIN_WORD = re.compile(r".{,7}|[A-Za-z_./ ]{,24}\d{,2}")
_LOGIN = re.compile(r"(?<=://)([^/\s:@]*:(?!\d+/)\S{1,300}|[^/\s]{16,})(?=@)")
_PARAMETER = re.compile(r"(?<![^\s?&;'\"(])([\w-]{1,50})=(?![^&;,\s]*\?)([^&;,\s'\"]+)")
_seen: set[str] = set()  # So that a library's message can't give them away either.


def names_secret(name: str, value: Any = None) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    opaque = isinstance(value, str) and not _PLAIN_WORD.fullmatch(value)
    return bool(_SECRET_NAME.search(words) or (opaque and _KEY_NAME.search(words)))


def hidden(values: Any, name: str = "") -> Any:
    """The values without their secrets, wherever those have been copied. References stay."""
    found: set[str] = set()

    def hide(name: str, value: Any) -> Any:
        if _is_secret(name, value):
            found.add(str(value))
            return HIDDEN
        return _without_logins(value) if isinstance(value, str) else value

    safe = map_leaves(hide, values, name)
    _seen.update(found)
    return map_leaves(lambda _, v: _without(found, v) if isinstance(v, str) else v, safe)


def scrub(text: str) -> str:
    """A message or a traceback, without any secret that this process has come across."""
    return _without_logins(_without(_seen, text))


def has_references(values: Any) -> bool:
    return REFERENCE in repr(values)


def map_leaves(change: Callable[[str, Any], Any], value: Any, name: str = "") -> Any:
    """`change` gets each leaf with its key, or with that of a secret which it is part of."""
    if isinstance(value, list):
        return [map_leaves(change, item, name) for item in value]
    if not isinstance(value, dict):
        return change(name, value)
    if "$type" in value:  # See literals.py.
        return value | {"value": map_leaves(change, value["value"], name)}
    inherits = names_secret(name)
    return {k: map_leaves(change, v, name if inherits else str(k)) for k, v in value.items()}


def _without(secrets: set[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN) if len(secret) > 6 else text  # Or it may be a word.
    return text


def _without_logins(text: str) -> str:
    """Covers `://user:password@host`, and `token=...` in a query or a connection string."""
    text = _LOGIN.sub(lambda login: login[0] if REFERENCE in login[0] else HIDDEN, text)
    return _PARAMETER.sub(lambda p: f"{p[1]}={HIDDEN}" if _is_secret(p[1], p[2]) else p[0], text)


def _is_secret(name: str, value: Any) -> bool:
    """A switch, a fraction or a small count is none, whatever its name."""
    text = str(value) if type(value) in (str, int) else ""
    return len(text) > 3 and REFERENCE not in text and names_secret(name, value)
