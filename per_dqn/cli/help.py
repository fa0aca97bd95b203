"""The text of `--help`, from the settings' own descriptions and defaults."""

import json

from per_dqn.config import SACSettings, Settings, TD3Settings
from per_dqn.config.files import CONFIG_DIR
from per_dqn.config.settings import AUTO, FOLLOWING, ReplaySettings
from per_dqn.config.validation import described_keys

_OF_SCHEMES = [f"replay.{key}" for key in ReplaySettings.scheme_keys]
_FIRST = "env steps seed alpha beta agent.lr agent.gamma agent.batch_size network.hidden"
_TEXT = """\
Train DQN, Rainbow, DDPG, TD3 or SAC with prioritized experience replay.

  {program} env=CartPole-v1 alpha=0.7
  tensorboard --logdir runs

The keys that most runs need, with their defaults. A preset may change those; what you type wins.
KEY=auto sets a preset's value aside. null means none, or off.
{first}
  agent=auto                        {agent}; auto: dqn, or sac
  replay=auto                       {replay}
  run_dir=null                      the run's folder; null: a new one under runs/
  resume=null                       a run's folder, to go on with it; add steps= to extend it

Options
  --cfg job                         print the settings that a command would use, and stop
  -m, --multirun                    sweep, as in: -m seed=0,1,2 replay=uniform,smoothed
  -cn, --config-name NAME           start from another config: {configs}
  -cd, --config-dir FOLDER          look for configs in this folder first
  --trust                           let someone else's run import the code that it names
  --hydra-help                      Hydra's other flags, such as --info and --shell-completion

All other keys. Where agents differ, the default is DQN's.
  presets=true                      there are presets for {env}
{rest}"""


def help_text(program: str) -> str:
    defaults = Settings(agent=SACSettings()).by_key() | Settings(agent=TD3Settings()).by_key()
    defaults |= Settings().by_key() | dict.fromkeys([*FOLLOWING, *_OF_SCHEMES], AUTO)
    lines = {}
    for key, field in described_keys().items():
        value = json.dumps(defaults.get(key), separators=(",", ":")).strip('"')
        lines[key] = f"  {f'{key}={value}' if key in defaults else key:<33} {field.description}"
    first = "\n".join(map(lines.pop, _FIRST.split()))
    groups = {group or "configs": _options(group) for group in ("agent", "replay", "env", "")}
    return _TEXT.format(program=program, first=first, rest="\n".join(lines.values()), **groups)


def _options(group: str) -> str:
    return ", ".join(sorted(path.stem for path in (CONFIG_DIR / group).glob("[!_]*.yaml")))
