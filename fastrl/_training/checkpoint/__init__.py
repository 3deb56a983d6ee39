"""The checkpoint format, and how an agent's state gets in and out of it."""
