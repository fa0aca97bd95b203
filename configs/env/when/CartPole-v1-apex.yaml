# @package _global_
# Of two actors one hardly explores, so learning to stay on the track takes longer.
steps: 200_000
