"""`fastrl.train`: a run folder with its logs, checkpoints and summary."""
