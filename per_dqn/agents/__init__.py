"""The learning rules in plain PyTorch. They are the specification, and run on any device."""
