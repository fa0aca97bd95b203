name: dqn
kind: dqn
lr: 1e-3
lr_end: 0.0
adam_eps: 1e-8
gamma: 0.99
batch_size: 64
n_step: 3
loss: huber
huber_delta: 10.0 # A narrow Huber loss learns the median, and ignores rare, large rewards.
max_grad_norm: 10.0
target_every: 250
tau: 1.0
priority: error
double: true
# Noisy layers explore by themselves.
epsilon_start: ${if:${agent.noisy},0.0,1.0}
epsilon_end: ${if:${agent.noisy},0.0,0.05}
epsilon_fraction: 0.2
hold_zipf: null
noisy: false
noise_std: 0.5
categorical: false
atoms: 51
v_min: -100.0
v_max: 100.0
