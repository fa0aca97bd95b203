# @package _global_
# Reducible loss: the learner reports another error, and the scheme stays proportional.
defaults:
  - proportional@replay
  - _self_

replay:
  name: relo
  uniform_mix: 0.5 # About half of all reducible losses are 0, and those items would starve.

agent:
  priority: reducible
