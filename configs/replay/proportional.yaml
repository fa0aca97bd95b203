name: proportional
_target_: per_dqn.replay.Proportional
eps: 1e-5
clip: null
