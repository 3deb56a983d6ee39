"""Replay memory: the ring, its public buffer, its stored form, and an agent's use of it."""
