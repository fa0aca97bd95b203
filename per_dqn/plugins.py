"""Classes that a config names through `_target_`."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from per_dqn.config import Pluggable, unknown_key
from per_dqn.errors import SettingsError


def constructor(
    section: str,
    settings: Pluggable,
    base: type,
    offered: Mapping[str, Any],
    required: Iterable[str] = (),
) -> Callable[..., Any]:
    """The named class, bound to its options.

    It gets those of `offered` that its signature accepts. It must take `required`, and every key
    that the user added to the section. Only a subclass of `base` is ever called, so a stored
    config can't name just any function.
    """
    target = settings.target
    try:
        found = pkgutil.resolve_name(target)
    except (ModuleNotFoundError, AttributeError, ValueError) as error:
        raise SettingsError(f"{section}._target_={target} can't be imported: {error}") from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise SettingsError(
            f"{section}._target_={target} must be a class that is a {base.__name__}; see the docs"
        )
    signature = inspect.signature(found)
    parameters = signature.parameters
    has_own_init = inspect.getattr_static(found, "__init__") is not vars(base)["__init__"]
    takes_any = has_own_init and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    added = settings.model_extra or {}
    for key in (*added, *required):
        if key not in parameters and not takes_any:
            raise SettingsError(unknown_key(f"{section}.{key}"))
    options = {key: value for key, value in offered.items() if takes_any or key in parameters}
    options.update(added)

    def construct(*arguments: Any) -> Any:
        try:
            signature.bind(*arguments, **options)
        except TypeError as error:
            raise SettingsError(f"{section}._target_={target} can't be built: {error}") from None
        return found(*arguments, **options)

    return construct
