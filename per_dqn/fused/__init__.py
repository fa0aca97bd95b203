"""The DQN update for MLPs, compiled for the CPU, in place on the torch learner's tensors."""
