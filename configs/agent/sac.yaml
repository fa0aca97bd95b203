defaults:
  - _actor_critic
  - _self_

name: sac
kind: sac
temperature: 1.0
target_entropy: null
