"""Errors, seeding, files, resource limits, and the loader of the compiled extension."""
