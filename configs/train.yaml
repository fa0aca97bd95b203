# Later entries win, and the command line wins over all. `python train.py --help` explains each key.
defaults:
  - _self_
  - network: default
  - agent: auto
  - optional family: null # Picked from the environment: atari, minatar, pixels or tabular.
  - family/when: null # Each when/ holds changes for special cases, which are picked too.
  - optional env: CartPole-v1 # Any id works; a file in env/ is its preset.
  - env/when: null
  - replay: proportional
  - replay/when: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

env: ${hydra:runtime.choices.env}
env_kwargs: {}
wrappers: []
action_mask: false
memory: false
explore: epsilon
hindsight: 0
demos: null
num_envs: 1
env_workers: 0
seed: 0
steps: 100_000
alpha: 0.6
beta: 0.4
beta_end: 1.0
device: auto
backend: auto
threads: null
run_dir: null
resume: null
init_from: null
tracker: null
callbacks: []
# A preset says which actions it was tuned for, and is skipped where env_kwargs change them.
tuned_for: null
# For a preset to read: scripts/apex.py makes it true.
under_apex: false

replay:
  capacity: 100_000
  uniform_mix: 0.0
  update_every: 1
  fields: []
  stages: []

preprocess:
  frame_stack: 1
  clip_rewards: false
  image: null

normalize:
  observations: true
  values: true

imitation:
  priority_bonus: 5.0
  margin: 5.0
  weight: 10.0
  pretrain_updates: 2000

atari:
  sticky_actions: null
  noop_max: 30
  frame_skip: 4
  life_loss_terminal: false

train:
  learning_starts: 1000
  every: 2
  updates: 1
  horizon: null
  precision: float32
  compile: false

eval:
  every: 5000
  episodes: 10
  max_steps: null
  stop_at: null
  share_env: false
  env: null
  env_kwargs: {}

log:
  every: 1000
  info: []

checkpoint:
  every: null

apex:
  send_every: 100
  refresh_every: 400
  timeout: 1800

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
