# @package _global_
# Noise alone never strays far enough to keep the track's ends in the buffer.
agent:
  epsilon_start: 1.0
