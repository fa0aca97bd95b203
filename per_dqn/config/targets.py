"""Classes and functions that a config names through `_target_`."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from per_dqn.config.literals import Live, decode, given_classes
from per_dqn.config.settings import Pluggable
from per_dqn.config.validation import unknown_key
from per_dqn.errors import SettingsError


def locate(key: str, target: str, base: type, or_function: bool = False) -> Any:
    """A subclass of `base`, so that a stored config can't have just anything called.

    Where a function will do, it is one written in Python outside the standard library.
    """
    found = target.found if isinstance(target, Live) else _by_name(key, target)
    if isinstance(found, type) and issubclass(found, base):
        return found
    package = str(found.__module__).partition(".")[0] if inspect.isfunction(found) else "builtins"
    if or_function and (isinstance(target, Live) or package not in sys.stdlib_module_names):
        return found
    kinds = f"a class that is a {base.__name__}{', or a function of yours' * or_function}"
    raise SettingsError(f"{key}={target} must be {kinds}; see the docs")


def constructor(
    section: str,
    settings: Pluggable,
    base: type,
    offered: Mapping[str, Any] | None = None,
    required: Iterable[str] = (),
    or_function: bool = False,
) -> Callable[..., Any]:
    """The named class, bound to its options.

    It gets those of `offered` that its signature accepts. It must take `required`, and every key
    that the user added to the section. An option `{_target_: NAME}` stands for that function.
    """
    key = f"{section}._target_"
    found = locate(key, settings.target, base, or_function)
    signature = inspect.signature(found)
    parameters = signature.parameters
    inherited = found.__init__ is base.__init__  # type: ignore[misc]
    takes_any = not inherited and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    added = decode(settings.model_extra or {}, section)
    for name in (*added, *required):
        if name not in parameters and not takes_any:
            raise SettingsError(unknown_key(f"{section}.{name}"))
    for name, option in added.items():
        if or_function and isinstance(option, dict) and option.keys() == {"_target_"}:
            added[name] = locate(key, option["_target_"], base, or_function)
    options = {k: v for k, v in (offered or {}).items() if takes_any or k in parameters} | added

    def construct(*arguments: Any) -> Any:
        try:
            signature.bind(*arguments, **options)
        except TypeError as error:
            raise SettingsError(f"{key}={settings.target} can't be built: {error}") from None
        return found(*arguments, **options)

    return construct


def _by_name(key: str, target: str) -> Any:
    if not target.startswith("<"):
        try:
            return pkgutil.resolve_name(target)
        except (ModuleNotFoundError, AttributeError, ValueError) as error:
            raise SettingsError(f"{key}={target} can't be imported: {error}") from None
    found = given_classes.get(target) or getattr(sys.modules["__main__"], target[1:-1], None)
    if isinstance(found, type):  # A notebook's class is still here, or has been defined again.
        return found
    argument = key.removesuffix("._target_").replace("eval.", "eval_")
    raise SettingsError(
        f"this run was made with the callable {target}, which it can't store; pass that again, "
        f"from Python: per_dqn.train(resume=FOLDER, {argument}=...)"
    )
