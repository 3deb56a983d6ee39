"""Agents and their training loops, with callbacks, evaluation, checkpoints, runs and export."""
