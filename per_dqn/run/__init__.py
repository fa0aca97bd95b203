"""The run folder: its config, curves, checkpoints, policies and summary."""
