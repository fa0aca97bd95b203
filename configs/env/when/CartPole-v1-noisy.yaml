# @package _global_
# With noise alone, some seeds end unsolved, so the preset's epsilon stays.
agent:
  epsilon_start: 1.0
