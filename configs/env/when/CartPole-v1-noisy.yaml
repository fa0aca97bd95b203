# @package _global_
agent:
  epsilon_end: 0.0
