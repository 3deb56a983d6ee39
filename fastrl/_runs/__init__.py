"""Training into a run folder: its lock, logs and checkpoints, and what is shown meanwhile."""
