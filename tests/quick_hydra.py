"""Composing is a third of the tests' time, and most tests choose the same few groups.

So for our own configs, Hydra composes each choice of groups once, and then applies a test's
values to a copy. A user's folder, or a setting of Hydra's, goes the whole way.
"""

import pickle

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname

from per_dqn.config import application, compose
from per_dqn.config.overrides import parse

_GROUPS = "env", "agent", "network", "replay", "family", "family/when"
_composed = {}


def hydra_compose(location, lines, job=0, cwd="."):
    overrides = [*map(parse, lines)]
    if location.sources or any(
        x.is_hydra_override() or x.package or "${" in x.input_line for x in overrides
    ):
        return application.hydra_compose(location, lines, job, cwd)
    values = [x for x in overrides if x.key_or_group not in _GROUPS]
    key = location, *(x.input_line for x in overrides if x.key_or_group in _GROUPS)
    if key not in _composed:
        _composed[key] = pickle.dumps(application.hydra_compose(location, key[1:]))
    config = pickle.loads(_composed[key])
    with application.explained_errors():
        ConfigLoaderImpl._apply_overrides_to_config(values, config)
    own = config.hydra
    own.overrides.task, own.runtime.cwd, own.runtime.output_dir = list(lines), cwd, cwd
    own.job.num, own.job.id = job, str(job)
    own.job.override_dirname = get_overrides_dirname(overrides, [], ",", "=")
    return config


def install():
    compose.hydra_compose = hydra_compose
