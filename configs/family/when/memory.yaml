# @package _global_
# A batch is a few sequences, so it is larger and comes less often.
agent:
  batch_size: 256
  target_every: 25

network:
  hidden: [64, 128]

train:
  every: 8
