# @package _global_
# Reducible loss: the learner reports another error, and the scheme stays proportional.
defaults:
  - proportional@replay
  - _self_

replay:
  name: relo

agent:
  priority: reducible
