# @package _global_
# Noisy layers explore by themselves.
agent:
  epsilon_start: ${suggested:0.0}
  epsilon_end: ${suggested:0.0}
