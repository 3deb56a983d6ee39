"""`CompiledEnv`: an environment in plain Python, which Numba compiles into a batch of instances.

Only the modules in `jit` import Numba, and they are imported when there is something to compile.
"""
