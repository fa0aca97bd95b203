# @package _global_
# Stands for AgentSettings.other_defaults, which lie outside the agent's section.
