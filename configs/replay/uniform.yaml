name: uniform
_target_: per_dqn.replay.Uniform
