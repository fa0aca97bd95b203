"""Failures whose message tells the user everything, so the command line shows no traceback."""

import importlib
from types import ModuleType

from per_dqn.secrets import scrub


class PerDqnError(Exception):
    """Base class."""

    def __init__(self, message: object = "") -> None:
        super().__init__(scrub(str(message)))


class SettingsError(PerDqnError, ValueError):
    """A setting is refused before any work is done."""


class RunError(PerDqnError, RuntimeError):
    """A run folder can't be read or written, or a run can't go on."""


class NonFiniteError(RunError):
    """An observation, reward, loss or weight is NaN or infinite."""


class EnvError(RunError):
    """An environment broke Gymnasium's interface, or contradicted its own spaces."""


class PeerLostError(RunError):
    """Another process of a distributed run has gone."""


def missing_extra(extra: str, purpose: str) -> SettingsError:
    return SettingsError(
        f"{purpose} needs the {extra} extra: pip install 'per-dqn[{extra}]' "
        f"(in a clone: pip install -e '.[{extra}]')"
    )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, purpose) from error
