"""Built-in settings by algorithm and environment id."""

import math
from collections.abc import Mapping
from typing import Any

from fastrl._config.preset_tables import GPU_PRESETS, PRESETS, Preset

Tables = Mapping[str, Mapping[str, Preset]]

NO_PRESET = Preset(1_000_000, {})
LEAST_SHARE = 0.75
"""Of a GPU preset's environments and timesteps. With less, the CPU's preset learns better."""
_BATCH_SIZES = ("batch_size", "aux_batch_size")
_NOT_FOR_A_GPU_PRESET = ("obs_differences", "rnn", "batch_episodes", "total_episodes")


def _listed(tables: Tables, algo: str, env_id: str, given: Mapping[str, Any]) -> Preset:
    env_id = "CartPole-v1" if env_id == "CartPole-v0" else env_id
    variant = given.get("variant", "") if algo == "ppo" else ""
    return tables.get(variant if variant in PRESETS else algo, {}).get(env_id, NO_PRESET)


def suits_gpu_preset(algo: str, env_id: str, given: Mapping[str, Any], ranks: int) -> bool:
    """Whether there is a GPU preset, and `given` leaves it worth taking.

    It has many environments and few updates. So it pays only if the environments step on the GPU,
    and it learns only with about its own number of environments and timesteps.
    """
    preset = _listed(GPU_PRESETS, algo, env_id, given)
    if preset is NO_PRESET or not given.get("preset", True):
        return False
    if given.get("frame_stack", 1) > 1 or any(given.get(name) for name in _NOT_FOR_A_GPU_PRESET):
        return False
    envs, timesteps = given.get("n_envs", math.inf) * ranks, given.get("total_timesteps")
    has_enough_envs = envs >= LEAST_SHARE * preset.settings["n_envs"]
    return has_enough_envs and (timesteps is None or timesteps >= LEAST_SHARE * preset.timesteps)


def _divided(preset: Preset, ranks: int) -> Preset:
    """A preset is tuned for its whole batch, so each rank takes a share of that."""
    whole, envs = preset.settings, preset.settings["n_envs"]
    own = math.ceil(envs / ranks)
    sizes = {name: whole[name] * own // envs for name in _BATCH_SIZES if name in whole}
    return Preset(preset.timesteps, {**whole, "n_envs": own, **sizes})


def _for_a_gpu(preset: Preset, given: Mapping[str, Any]) -> Preset:
    """More environments make larger minibatches there, and not more: each has a fixed cost."""
    own = preset.settings
    if "batch_size" not in own or "buffer_size" in own:
        return preset
    envs = given.get("n_envs", own["n_envs"])
    batch = own["batch_size"] * envs // own["n_envs"]
    rows = envs * (given.get("n_steps") or own["n_steps"])
    return Preset(preset.timesteps, {**own, "batch_size": max(own["batch_size"], min(batch, rows))})


def find_preset(
    algo: str,
    env_id: str | None,
    given: Mapping[str, Any],
    ranks: int = 1,
    *,
    on_gpu: bool = False,
    tables: Tables = PRESETS,
) -> Preset:
    """The preset for each rank of a run whose caller has set `given`."""
    if env_id is None or not given.get("preset", True):
        return NO_PRESET
    if (preset := _listed(tables, algo, env_id, given)) is NO_PRESET:
        return preset
    preset = _divided(preset, ranks)
    settings = dict((_for_a_gpu(preset, given) if on_gpu else preset).settings)
    if given.get("desired_kl") is not None and isinstance(settings["learning_rate"], str):
        settings["learning_rate"] = settings["learning_rate"].removeprefix("lin_")  # It adapts.
    if given.get("variant") == "kl_penalty":
        settings.pop("clip_range", None)
    if given.get("batch_episodes") is not None:
        settings.pop("n_steps", None)
    return Preset(preset.timesteps, settings)
