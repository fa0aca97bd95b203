_target_: per_dqn.networks.Network
hidden: [128, 128]
dueling: null
layer_norm: false
conv: null
