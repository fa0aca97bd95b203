"""Finding secrets. The more a name or a place suggests one, the less its looks have to.

Anything counts under `password`, what is not plain words under `data_key` or in a web address, and
elsewhere only what looks random.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

Replace = Callable[[str], str]

# A mark or a reference stands for a secret, and is none.
STAND_IN = r"<hidden[\w -]{0,30}>|\$\{oc\.env:[^}]{0,200}\}?"

_CREDENTIAL = re.compile(
    r"(pass(word|wd|phrase)|(api|access|secret|private|licen[cs]e)_?key)(?!.*(file|path|name)$)"
    r"|(secrets?|credentials?|authorization|cookies?|(^|_)(pwd|pass|auth|bearer))_?\d*$"
    r"|(^|_)(pw|jwt|creds|passcode)$|(access|api|auth|bearer|bot|refresh|session)_?tokens?$"
)
_MAYBE_CREDENTIAL = re.compile(
    r"(keys?|sig|signature|token)_?\d*$|(^|_)(secret|tokens?|auth|pat)(?!.*(file|path|dir|url)$)(_|$)"
)
_DATABASE = re.compile(r"(^|_)(dsn|db|database|conn|connection)(_|$)")
# These name code or its version. A policy could not be loaded without them.
_IDENTIFIER = re.compile(r"(_target_|(^|_)(env|env_factory|revision|commit|sha\d*|md5|hash))$")

_PRIVATE_KEY = r"(?P<value>-----BEGIN [A-Z ]*PRIVATE KEY[\s\S]*?(KEY[A-Z ]*-----\Z|\Z))"
_LOGIN = r"(?<=://)(?P<value>[^/\s:@]*:(?!\d+/)\S{1,300}|[^/\s]{16,})(?=@)"
_BARE_LOGIN = r"(?<![^\s='\"(:])\w{1,50}[/:](?P<value>[^/\s]{1,300})(?=@[\w/(])"
_HEADER = r"^((Bearer|Basic) |[\w-]{0,50}(?i:key|token|secret|cookie): )(?P<value>\S{8,})$"
# `name=x`, `name='x'`, `--name x`, `"name": "x"` or `Name: Bearer x`.
_PARAMETER = (
    r"(?<![^\s?&;'\"({])(?P<name>(?P<flag>--)?[\w-]{1,50})"
    r"(=['\"]?|['\"]: ?['\"]|: (Bearer|Basic|Token) |(?(flag) |(?!)))"
    r"(?![^&;,\s]{0,2000}\?)(?P<value>[^&;,\s'\"]+)"
)
_WEB_PATH = r"((http|ws)s?://[^/?\s]++|\w\.(com|io|net|org)(?=/))(?P<value>[^\s'\"]+)"
_BASE64 = r"(?<![^\s='\"])(?P<value>(?!/)([A-Za-z\d+/]{4}){10,}([A-Za-z\d+/]{2,3}=+)?)(?![^\s'\"])"
_FILE_PATH = r"(?<![^\s'\"?&;])[^\s'\"?&;/\\]*[/\\][^\s'\"?&;]*"
_WORD = r"(?P<value>[A-Za-z\d][\w+%~-]{11,})"

_RUN = re.compile(r"[A-Za-z\d]+")
_HEXADECIMAL = re.compile(r"[a-f\d]{16,}|[A-F\d]{16,}")
# What is common in random text and rare in names: a letter beside a digit, a capital that begins
# no word, and a pile of consonants.
_ODDITY = re.compile(
    r"\d(?=[A-Za-z])|[A-Za-z](?=\d)|[a-z](?=[A-Z](?![a-z]{2}))|(?i:[^\daeiouy](?=[^\daeiouy]{4}))"
)


def names_credential(name: str) -> bool:
    """Whether what lies under this name can only be a way to log in."""
    return bool(_CREDENTIAL.search(_snake_case(name)))


@functools.lru_cache(maxsize=1024)  # It is asked about each key, whenever settings are shown.
def names_secret(name: str) -> bool:
    """Whether it may be one, as under `token`, which may also be a currency or a word's number."""
    return names_credential(name) or bool(_MAYBE_CREDENTIAL.search(_snake_case(name)))


def is_secret(name: str, value: Any) -> bool:
    """As a whole, by its name. A switch, a fraction or a small count never is."""
    text = str(value) if type(value) in (str, int) else ""
    if len(text) < 4 or re.search(STAND_IN, text):
        return False
    return names_credential(name) or (names_secret(name) and _is_opaque(text))


def replace_placed(text: str, replace: Replace, name: str = "") -> str:
    """Those that their place gives away: in a login, a header, a parameter or a web address."""

    def in_address(rest: str) -> str:
        return _sub(_WORD, rest, replace, lambda word: _is_opaque(word["value"]))

    in_database = _DATABASE.search(_snake_case(name))
    for pattern in _PRIVATE_KEY, _LOGIN, _HEADER:
        text = _sub(pattern, text, replace, lambda _: True)
    text = _sub(_BARE_LOGIN, text, replace, lambda login: in_database or _is_opaque(login["value"]))
    text = _sub(_PARAMETER, text, replace, lambda pair: is_secret(pair["name"], pair["value"]))
    return re.sub(_WEB_PATH, lambda address: _with_value(address, in_address), text)


def replace_secrets(text: str, replace: Replace, name: str = "") -> str:
    """Also those that only look like one. A file's path may hold a hash, and stays."""
    if _IDENTIFIER.search(_snake_case(name)) and re.fullmatch(r"[\w.:/<>-]+", text):
        return text

    def is_base64(found: re.Match[str]) -> bool:
        word = found["value"]
        return word.count("/") < len(word) / 9 and word != word.lower() and _is_random(word)

    text = _sub(_BASE64, replace_placed(text, replace, name), replace, is_base64)
    return _sub(f"{_FILE_PATH}|{_WORD}", text, replace, lambda word: _is_random(word["value"]))


def _sub(pattern: str, text: str, replace: Replace, counts: Callable[[re.Match[str]], Any]) -> str:
    """Replace the group `value` of each match that counts."""

    def change(found: re.Match[str]) -> str:
        is_new = found["value"] and not re.search(STAND_IN, found["value"])
        return _with_value(found, replace) if is_new and counts(found) else found[0]

    return re.sub(f"{pattern}|{STAND_IN}", change, text)


def _with_value(found: re.Match[str], replace: Replace) -> str:
    """The value ends the match."""
    return found.string[found.start() : found.start("value")] + replace(found["value"])


def _is_opaque(text: str) -> bool:
    """Whether it is anything but words and numbers, as `prices_2023` and `desiredGoal` are."""
    pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", text)
    is_odd = any(len(run) > 5 and len(_ODDITY.findall(run)) > 2 for run in _RUN.findall(text))
    return is_odd or max(map(len, pieces), default=0) > 14 or _is_random(text)


def _is_random(word: str) -> bool:
    may_be_uuid = word.count("-") == 4
    digits = _HEXADECIMAL.findall(word.replace("-", "") if may_be_uuid else word)
    if any(len(set(each)) > 6 and len(_ODDITY.findall(each)) > 2 for each in digits):
        return True
    long = "".join(run for run in _RUN.findall(word) if len(run) > 7)
    is_varied = len(long) > 15 and len(set(long)) > 9  # Unlike a map, or a sequence of moves.
    return is_varied and len(_ODDITY.findall(long)) > max(4, len(long) / 5)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
