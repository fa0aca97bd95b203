# @package _global_
tuned_for: continuous
steps: 20_000

eval:
  episodes: 50 # The start alone moves a return by hundreds.
