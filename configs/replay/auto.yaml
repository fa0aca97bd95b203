# Smoothed priorities, but proportional ones with demonstrations or on Atari, and none on a log.
defaults:
  - smoothed
