# Each key's default is in per_dqn/config/settings.py, and `python train.py --help` shows it.
# Later entries win, and the command line wins over all.
defaults:
  - _self_
  - network: default
  - agent: auto
  - optional family: null # Picked from the environment: atari, minatar, pixels or tabular.
  - optional family/when: null # Picked from the switches that are on.
  - optional env: CartPole-v1 # Any id works; a file in env/ is its preset.
  - replay: auto
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

env: ${hydra:runtime.choices.env}
run_dir: null
resume: null
presets: true
# A preset says which actions it was tuned for, and is skipped where env_kwargs change them.
tuned_for: null

# Run folders are made only once the settings have passed, and not by Hydra.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: .
    subdir: ""
  job:
    name: per-dqn
    chdir: false
