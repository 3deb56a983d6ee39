"""Environments of every backend, behind the one vector interface `VecEnv`.

The modules that a worker process imports must not import torch.
"""
