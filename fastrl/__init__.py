"""Reinforcement learning on a compiled core.

What `__all__` lists is public. Modules and attributes with a leading underscore are not.
"""

from importlib import import_module as _import_module
from pkgutil import extend_path as _extend_path
from typing import TYPE_CHECKING as _TYPE_CHECKING

from fastrl._distributed.world import (
    end_job_on_uncaught_exceptions as _end_job_on_uncaught_exceptions,
)
from fastrl._utils.errors import FastRLError
from fastrl._version import __version__ as __version__

__all__ = [
    "A2C",
    "ACER",
    "DDPG",
    "DQN",
    "NPG",
    "PPG",
    "PPO",
    "QRDQN",
    "SAC",
    "TD3",
    "TQC",
    "TRPO",
    "Callback",
    "FastRLError",
    "Population",
    "ReplayBuffer",
    "RolloutBuffer",
    "envs",
    "evaluate",
    "export",
    "load",
    "ops",
    "play",
    "plot",
    "train",
]

# In a checkout's root this folder shadows the installed one, which alone has the compiled module.
__path__ = _extend_path(__path__, __name__)

_end_job_on_uncaught_exceptions()

if _TYPE_CHECKING:
    from fastrl import envs, ops
    from fastrl._buffers.replay import ReplayBuffer
    from fastrl._buffers.rollout import RolloutBuffer
    from fastrl._experiments.curves import plot
    from fastrl._experiments.population.api import Population
    from fastrl._training.agents import (
        A2C,
        ACER,
        DDPG,
        DQN,
        NPG,
        PPG,
        PPO,
        QRDQN,
        SAC,
        TD3,
        TQC,
        TRPO,
    )
    from fastrl._training.callbacks import Callback
    from fastrl._training.checkpoint.load import load
    from fastrl._training.evaluation import evaluate
    from fastrl._training.export import export
    from fastrl._training.play import play
    from fastrl._training.runs.train import train
else:
    # Loaded on first use, so that `fastrl --help` and environment workers do without torch.
    _HOMES = {
        **dict.fromkeys(("A2C", "NPG", "PPG", "PPO", "TRPO"), "_training.agents"),
        **dict.fromkeys(("ACER", "DDPG", "DQN", "QRDQN", "SAC", "TD3", "TQC"), "_training.agents"),
        "Callback": "_training.callbacks",
        "train": "_training.runs.train",
        "Population": "_experiments.population.api",
        "plot": "_experiments.curves",
        "play": "_training.play",
        "export": "_training.export",
        "load": "_training.checkpoint.load",
        "evaluate": "_training.evaluation",
        "ReplayBuffer": "_buffers.replay",
        "RolloutBuffer": "_buffers.rollout",
    }

    def __getattr__(name: str) -> object:
        if name in ("envs", "ops", "sb3"):
            return _import_module(f"fastrl.{name}")
        if name in _HOMES:
            return getattr(_import_module(f"fastrl.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'fastrl' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
