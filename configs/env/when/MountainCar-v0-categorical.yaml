# @package _global_
# Rainbow keeps its double Q.
agent:
  munchausen: false
