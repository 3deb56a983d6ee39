"""Batched environments for any library, as `gymnasium.vector.VectorEnv`s."""

from fastrl._envs.make import make

__all__ = ["make"]
