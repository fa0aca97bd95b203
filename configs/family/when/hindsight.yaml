# @package _global_
agent:
  n_step: 1 # The actions after a step were not aimed at its new goal.

replay:
  capacity: 500_000 # The copies take room too.
