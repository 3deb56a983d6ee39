"""The `fastrl` command."""
