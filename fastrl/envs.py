"""Batched environments for any library, as `gymnasium.vector.VectorEnv`s."""

from fastrl._envs.making import make

__all__ = ["make"]
