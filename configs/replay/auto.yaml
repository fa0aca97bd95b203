# Smoothed priorities, but proportional ones with demonstrations or on Atari.
defaults:
  - smoothed
