"""The agents' updates, compiled for the CPU, in place on the torch learner's tensors."""
