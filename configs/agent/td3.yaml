defaults:
  - _actor_critic
  - _self_

name: td3
kind: td3
_target_: per_dqn.agents.TD3
policy_delay: 2
target_noise: 0.2
target_noise_clip: 0.5
exploration_noise: 0.1
