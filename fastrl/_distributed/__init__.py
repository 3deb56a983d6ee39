"""Training on several ranks with MPI."""
