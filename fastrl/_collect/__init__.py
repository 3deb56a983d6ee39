"""Running a policy in environments. It knows nothing of the algorithm."""
