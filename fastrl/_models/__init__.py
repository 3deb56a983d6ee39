"""Policies, networks, losses, optimisers and normalisers, and the backend they run on."""
