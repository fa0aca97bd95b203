"""The text of `--help`, from the settings' own descriptions."""

import itertools
import textwrap

from per_dqn.config.files import CONFIG_DIR
from per_dqn.config.validation import described_keys

_INTRODUCTION = """\
Train DQN, Rainbow, DDPG, TD3 or SAC with prioritized experience replay.

  {program} env=CartPole-v1
  {program} env=CartPole-v1 alpha=0.7 beta=0.5
  {program} resume=runs/FOLDER
  tensorboard --logdir runs

Options
  --cfg job                 print the settings that a command would use, and stop
  -m, --multirun            sweep, as in: -m seed=0,1,2 replay=uniform,proportional
  -cn, --config-name NAME   start from another config: {configs}
  -cd, --config-dir FOLDER  look for configs in this folder first
  --trust                   let resume= import files from inside the run's folder
  --hydra-help              Hydra's other flags, such as --info and --shell-completion

Groups
  agent=   {agent} (auto: dqn, or sac for continuous actions)
  replay=  {replay}
  env=     any id; these have presets: {env}

Settings (KEY=VALUE; the command line wins over any preset)"""

_FOLDER_KEYS = {
    "run_dir": "the run's folder; null: a new one under runs/",
    "resume": "a run's folder, to go on with it; add steps= to extend it",
}


def help_text(program: str) -> str:
    groups = {group: _options(group) for group in ("agent", "replay", "env")}
    lines = [_INTRODUCTION.format(program=program, configs=_options(""), **groups)]
    keys = {**_FOLDER_KEYS, **dict(described_keys())}
    for _, section in itertools.groupby(keys, lambda key: key.rpartition(".")[0]):
        for key in section:
            lead = f"  {key:<28}"
            indent = " " * len(lead)
            lines.append(
                textwrap.fill(keys[key], 100, initial_indent=lead, subsequent_indent=indent)
            )
        lines.append("")
    return "\n".join(lines).rstrip()


def _options(group: str) -> str:
    return ", ".join(sorted(path.stem for path in (CONFIG_DIR / group).glob("[!_]*.yaml")))
