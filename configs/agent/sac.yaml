defaults:
  - _actor_critic
  - _self_

name: sac
kind: sac
_target_: per_dqn.agents.SAC
temperature: 1.0
target_entropy: null
