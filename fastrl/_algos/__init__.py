"""The algorithms, a file for each. Each is written once, for any network, device and collector."""
