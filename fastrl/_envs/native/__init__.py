"""The environments that are compiled into the core."""
