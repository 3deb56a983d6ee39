"""Built-in settings by algorithm and environment id."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Preset:
    """`timesteps` is the command line's default budget, in which `settings` solve the task."""

    timesteps: int
    settings: Mapping[str, Any]


NO_PRESET = Preset(1_000_000, {})

# From bench/preset_search.py, rounded: a column for each environment.
# fmt: off
_PPO_IDS = (
    "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0",
    "LunarLander-v3", "LunarLanderContinuous-v3",
)
_PPO_TIMESTEPS =    (51_200, 204_800, 204_800, 409_600, 204_800, 491_520, 983_040)
_PPO_TABLE: Mapping[str, tuple[float | None, ...]] = {
    "n_envs":       (32,     32,      64,      32,      32,      32,      32),
    "n_steps":      (64,     128,     32,      64,      256,     128,     256),
    "batch_size":   (256,    128,     256,     128,     1024,    256,     256),
    "n_epochs":     (4,      2,       2,       3,       4,       4,       3),
    "first_rate":   (2e-3,   5e-3,    3e-3,    6e-3,    1.2e-3,  3e-3,    3e-3),
    "gamma":        (0.998,  0.98,    0.996,   0.998,   0.998,   0.997,   0.997),
    "gae_lambda":   (0.97,   0.82,    0.96,    0.86,    0.96,    0.96,    0.96),
    "ent_coef":     (0.01,   0.02,    0.02,    0.02,    0.003,   0.007,   0.01),
    "clip_range":   (0.2,    0.24,    0.2,     0.22,    0.2,     0.25,    0.22),
    "vf_coef":      (1.3,    1.1,     1.2,     1.1,     0.5,     1.0,     0.7),
    "log_std_init": (None,   0.5,     None,    None,    0.0,     None,    -0.3),
}
# fmt: on


def _ppo_preset(column: int) -> Preset:
    settings: dict[str, Any] = {
        name: row[column] for name, row in _PPO_TABLE.items() if row[column] is not None
    }
    settings["learning_rate"] = f"lin_{settings.pop('first_rate')}"
    settings["normalize_obs"] = settings["normalize_value"] = True
    return Preset(_PPO_TIMESTEPS[column], settings)


_PRESETS = {("ppo", env_id): _ppo_preset(column) for column, env_id in enumerate(_PPO_IDS)}
_PRESETS["ppo", "CartPole-v0"] = _PRESETS["ppo", "CartPole-v1"]


def _divided(preset: Preset, ranks: int) -> Preset:
    """A preset is tuned for its whole batch, so each rank takes a share of that."""
    if preset is NO_PRESET:
        return preset
    envs, batch = preset.settings["n_envs"], preset.settings["batch_size"]
    own = math.ceil(envs / ranks)
    share = {"n_envs": own, "batch_size": batch * own // envs}
    return Preset(preset.timesteps, {**preset.settings, **share})


def _for_a_gpu(preset: Preset, given: Mapping[str, Any]) -> Preset:
    """More environments make larger minibatches there, and not more: each has a fixed cost."""
    if preset is NO_PRESET:
        return preset
    own = preset.settings
    envs = given.get("n_envs", own["n_envs"])
    batch = own["batch_size"] * envs // own["n_envs"]
    rows = envs * (given.get("n_steps") or own["n_steps"])
    return Preset(preset.timesteps, {**own, "batch_size": max(own["batch_size"], min(batch, rows))})


def find_preset(
    algo: str, env_id: str | None, given: Mapping[str, Any], ranks: int = 1, *, on_gpu: bool = False
) -> Preset:
    """The preset for each rank of a run whose caller has set `given`."""
    if env_id is None or not given.get("preset", True):
        return NO_PRESET
    preset = _divided(_PRESETS.get((algo, env_id), NO_PRESET), ranks)
    preset = _for_a_gpu(preset, given) if on_gpu else preset
    if given.get("desired_kl") is not None and "learning_rate" in preset.settings:
        start = preset.settings["learning_rate"].removeprefix("lin_")  # It adapts from there.
        return Preset(preset.timesteps, {**preset.settings, "learning_rate": start})
    return preset
