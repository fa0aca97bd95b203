# @package _global_
network:
  hidden: [256]

agent:
  lr: 2.5e-4
  batch_size: 32

train:
  every: 4

eval:
  every: 10_000
