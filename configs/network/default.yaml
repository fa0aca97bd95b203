_target_: per_dqn.networks.Network
hidden: [64, 64]
dueling: false
conv: null
