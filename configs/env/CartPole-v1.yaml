# @package _global_
tuned_for: discrete
steps: 50_000
