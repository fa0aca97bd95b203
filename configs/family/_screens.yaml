# @package _global_
# Part of the Atari task as it is published, and so kept with presets=false.
preprocess:
  frame_stack: 4
  clip_rewards: true
