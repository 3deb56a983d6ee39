"""Compiles a `CompiledEnv` with Numba, so that it computes what the interpreter computes."""
