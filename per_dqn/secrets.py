"""What counts as a secret, and the form in which settings may be written or printed."""

import re
from collections.abc import Callable
from typing import Any

HIDDEN = "<hidden>"
REFERENCE = "${oc.env:"
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|(api|access|secret|private|licen[cs]e)_?key)(?!.*(file|path|name)$)"
    r"|(secrets?|token|credentials?|authorization|cookies?|(^|_)(pwd|pass|auth|bearer))_?\d*$"
    r"|(^|_)(pw|jwt|creds|passcode)$"
)
# A secret's, unless it holds a plain word.
_KEY_NAME = re.compile(
    r"(key|sig|signature)$|(^|_)(secret|tokens?|auth)(?!.*(file|path|dir|url)$)(_|$)"
)
_PLAIN_WORD = re.compile(r".{,7}|[A-Za-z_./ ]{,24}\d{,2}")
_LOGIN = re.compile(r"(?<=://)([^/\s:@]*:(?!\d+/)\S{1,300}|[^/\s]{16,})(?=@)")
# A name and its value: `name=x`, `name='x'`, `--name x`, `"name": "x"` or `Name: Bearer x`.
_PARAMETER = re.compile(
    r"(?<![^\s?&;'\"({])(?P<name>(?P<flag>--)?[\w-]{1,50})"
    r"(?P<sign>=['\"]?|['\"]: ?['\"]|: (?:Bearer|Basic|Token) |(?(flag) |(?!)))"
    r"(?![^&;,\s]*\?)(?P<value>[^&;,\s'\"]+)"
)
_HEADER = re.compile(r"^((?:Bearer|Basic) |[\w-]*(?i:key|token|secret|cookie): )(?!\$\{)\S{8,}$")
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
        # In a header's pair, or on a command line, a value follows its name.
        names = [name, *(item if _names_the_next(item, value) else name for item in value)]
        return [map_leaves(change, item, own) for item, own in zip(value, names, strict=False)]
    if not isinstance(value, dict):
        return change(name, value)
    if "$type" in value:  # See literals.py.
        return value | {"value": map_leaves(change, value["value"], name)}
    inherits = names_secret(name)
    return {k: map_leaves(change, v, name if inherits else str(k)) for k, v in value.items()}


def _names_the_next(item: Any, items: list[Any]) -> bool:
    is_name = isinstance(item, str) and (len(items) == 2 or item.startswith("--"))
    return is_name and bool(re.fullmatch(r"[\w-]{1,30}", item)) and names_secret(item)


def _without(secrets: set[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN) if len(secret) > 6 else text  # Or it may be a word.
    return text


def _without_logins(text: str) -> str:
    """Covers `://user:password@host`, and `token=...` in a query, a header or a command line."""
    text = _LOGIN.sub(lambda login: login[0] if REFERENCE in login[0] else HIDDEN, text)

    def hide(found: re.Match[str]) -> str:
        is_secret = _is_secret(found["name"], found["value"])
        return f"{found['name']}{found['sign']}{HIDDEN}" if is_secret else found[0]

    return _PARAMETER.sub(hide, _HEADER.sub(rf"\1{HIDDEN}", text))


def _is_secret(name: str, value: Any) -> bool:
    """A switch, a fraction or a small count is none, whatever its name."""
    text = str(value) if type(value) in (str, int) else ""
    return len(text) > 3 and REFERENCE not in text and names_secret(name, value)
