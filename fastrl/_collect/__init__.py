"""Collectors, which run a policy in environments. They know nothing of the algorithm."""
