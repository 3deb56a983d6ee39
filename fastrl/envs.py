"""Environments that compile from Python, and batches as `gymnasium.vector.VectorEnv`s."""

from fastrl._envs.compiled.env import CompiledEnv
from fastrl._envs.make import make

__all__ = ["CompiledEnv", "make"]
