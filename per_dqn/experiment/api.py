"""Training from Python."""

import dataclasses
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from per_dqn.config import literals
from per_dqn.config.application import Application
from per_dqn.config.compose import Composer
from per_dqn.config.given import Given, name_of
from per_dqn.config.overrides import PATH_KEYS, literal, split_paths
from per_dqn.config.settings import flatten
from per_dqn.envs.probe import Probe
from per_dqn.errors import SettingsError
from per_dqn.experiment import job
from per_dqn.experiment.request import Request, label_of, request_for
from per_dqn.run.trust import no_imports_from
from per_dqn.training.console import Console

_one_at_a_time = threading.RLock()


def train(
    *overrides: str | Iterable[str] | Mapping[str, Any],
    config_name: str = "train",
    config_dir: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    trust: bool = False,
    **settings: Any,
) -> job.Result:
    """Run the job that `python train.py` would, and return its folder and summary.

    Settings are overrides as on the command line, keywords, or both:

        train("env=CartPole-v1", "agent.lr=1e-3")
        train(env="CartPole-v1", alpha=0.7, agent={"lr": 1e-3}, env_kwargs={"g": 9.8})
        train(env=make_env, wrappers=[wrap], callbacks=[Mine()], steps=100_000)

    `trust` lets a resumed run import files from inside its folder. Calls from several threads take
    turns, since torch's random stream belongs to the whole process.
    """
    lines: list[str] = []
    objects: dict[str, Any] = {"env_kwargs": {}}
    for group in (*overrides, settings):
        if isinstance(group, Mapping):
            pairs = flatten(_without_objects(group, objects)).items()
            lines += [_line(key, value) for key, value in pairs if not isinstance(value, Mapping)]
        else:
            lines += [group] if isinstance(group, str) else group
    given = Given(**{key: value for key, value in objects.items() if key != "env_kwargs"})
    if given.eval_env:
        name = name_of(given.eval_env)
        lines += [f"eval.env={literal(name)}", f"++eval.env_factory={literal(name)}"]
    fixed: dict[str, Any] = {}
    if objects["env_kwargs"]:
        fixed["env_kwargs"] = literals.encode("env_kwargs", objects["env_kwargs"])
    if given.wrappers is not None:
        fixed["wrappers"] = [_wrapper_entry(wrapper) for wrapper in given.wrappers]

    app = Application(config_name, None if config_dir is None else os.fspath(config_dir))
    composer = Composer(Probe(given), app, fixed=fixed)
    changes = {key: fixed[key] for key in fixed.keys() - {"wrappers"}}
    with _one_at_a_time, no_imports_from(split_paths(lines)[1].get("resume"), trust):
        request = request_for(lines, lambda: composer.compose(lines)[1:3], changes=changes)
        if request.resumes:
            _check_given_again(request, given)
        label = label_of(
            [*lines, *(f"{key}={value}" for key, value in objects["env_kwargs"].items())]
        )
        return job.run(dataclasses.replace(request, given=given, label=label), Console(quiet))


def _without_objects(group: Mapping[str, Any], objects: dict[str, Any]) -> dict[str, Any]:
    """Move into `objects` what Hydra's grammar would alter, or can't hold."""
    rest = {}
    for key, value in group.items():
        if key == "eval_env" and (value is None or isinstance(value, str)):
            rest["eval.env"] = value
        elif key in ("env", "eval_env") and not isinstance(value, str):
            if not callable(value):
                raise SettingsError(
                    f"env must be an id, or a callable that makes the environment, such as its "
                    f"class or a lambda; got a {type(value).__name__}"
                )
            objects[key] = value
        elif key in ("wrappers", "callbacks"):
            many = isinstance(value, Sequence) and not isinstance(value, str)
            objects[key] = list(value) if many else [] if value is None else [value]
        elif key == "env_kwargs" and isinstance(value, Mapping):
            objects[key] |= value
        else:
            rest[key] = value
    return rest


def _wrapper_entry(wrapper: Any) -> Any:
    if isinstance(wrapper, str | Mapping):
        return wrapper
    if not callable(wrapper):
        raise SettingsError(f"wrappers takes callables from env to env, not {wrapper!r}")
    return {"_target_": name_of(wrapper)}


def _check_given_again(request: Request, given: Given) -> None:
    settings = request.settings
    if given.env and not settings.env_factory:
        raise SettingsError(f"env can't change in a resumed run, which has {settings.env}")
    if given.wrappers is not None and len(given.wrappers) != len(settings.wrappers):
        names = [entry.target for entry in settings.wrappers]
        raise SettingsError(f"wrappers can't change in a resumed run, which has {names}")


def _line(key: str, value: Any) -> str:
    if key in PATH_KEYS and value is not None:
        return f"{key}='{os.fspath(value)}'"
    # Keys below these may be new, and are checked by whatever receives them.
    may_be_new = key.startswith(
        ("env_kwargs.", "eval.env_kwargs.", "preprocess.image.", "network.", "replay.", "agent.")
    )
    return f"{'++' if may_be_new else ''}{key}={_literal(key, value)}"


def _literal(key: str, value: Any) -> str:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{','.join(_literal(key, item) for item in value)}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{name}:{_literal(key, item)}' for name, item in value.items())}}}"
    if isinstance(value, str | os.PathLike):
        return literal(os.fspath(value))
    if value is None or isinstance(value, bool | int | float):
        return "null" if value is None else repr(value)
    raise SettingsError(f"{key} must be a number, text or a list of them, got {value!r}")
