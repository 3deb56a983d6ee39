"""Gymnasium's and EnvPool's environments, in this process or in workers."""
