"""The algorithms, each written once, for any network and any source of rollouts."""
