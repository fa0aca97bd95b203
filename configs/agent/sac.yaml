defaults:
  - _actor_critic
  - _self_

name: sac
kind: sac
_target_: per_dqn.agents.SAC
temperature: 0.1 # At 1, a short run prefers its entropy bonus to reaching a goal.
target_entropy: null
