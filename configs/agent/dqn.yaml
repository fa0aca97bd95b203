name: dqn
kind: dqn
_target_: per_dqn.agents.DQN
lr: 1e-3
lr_end: 0.0
adam_eps: 1e-8
gamma: 0.995
batch_size: 64
n_step: 5
loss: huber
huber_delta: 100.0 # A narrow Huber loss learns the median, and ignores rare, large rewards.
max_grad_norm: 10.0
target_every: 100
tau: 1.0
priority: error
double: true
epsilon_start: 1.0
epsilon_end: 0.05
epsilon_fraction: 0.2
hold_zipf: 2.0 # Independent random actions cancel out, and never get far.
hold_fraction: 0.1
cut_returns: true # Long returns would count exploring moves against the policy.
munchausen: false
munchausen_tau: 0.03
munchausen_alpha: 0.9
noisy: false
noise_std: 0.5
categorical: false
atoms: 51
v_min: null
v_max: null
head: null
target_rule: null
