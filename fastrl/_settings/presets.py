"""Built-in settings by algorithm and environment id."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Preset:
    """`timesteps` is the command line's default budget, in which `settings` solve the task."""

    timesteps: int
    settings: Mapping[str, Any]


NO_PRESET = Preset(1_000_000, {})

_PPO_CARTPOLE = Preset(102_400, {"n_envs": 8, "n_steps": 256, "learning_rate": "lin_5e-4"})
_PPO_PENDULUM = Preset(
    102_400,
    {
        "n_envs": 8,
        "n_steps": 128,
        "batch_size": 128,
        "learning_rate": "lin_2e-3",
        "gamma": 0.95,
        "gae_lambda": 0.9,
        "normalize_obs": True,
        "normalize_value": True,
    },
)
_PPO_LANDER = Preset(
    512_000,
    {
        "n_envs": 16,
        "n_steps": 256,
        "batch_size": 256,
        "learning_rate": "lin_1e-3",
        "gamma": 0.999,
        "gae_lambda": 0.97,
        "ent_coef": 0.01,
        "normalize_obs": True,
        "normalize_value": True,
    },
)

_PRESETS = {
    ("ppo", "CartPole-v0"): _PPO_CARTPOLE,
    ("ppo", "CartPole-v1"): _PPO_CARTPOLE,
    ("ppo", "Pendulum-v1"): _PPO_PENDULUM,
    ("ppo", "LunarLander-v3"): _PPO_LANDER,
    ("ppo", "LunarLanderContinuous-v3"): _PPO_LANDER,
}


def find_preset(algo: str, env_id: str | None, given: Mapping[str, Any]) -> Preset:
    """The preset for a run whose caller has set `given`."""
    if env_id is None or not given.get("preset", True):
        return NO_PRESET
    return _PRESETS.get((algo, env_id), NO_PRESET)
