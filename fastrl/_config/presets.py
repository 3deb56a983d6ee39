"""Looks up the preset for an algorithm and an environment id, and adapts it to the run."""

import math
from collections.abc import Mapping
from typing import Any

from fastrl._config.ppo import PPOSettings
from fastrl._config.preset_tables import GPU_PRESETS, PRESETS, Preset

Tables = Mapping[str, Mapping[str, Preset]]

NO_PRESET = Preset(1_000_000, {})
LEAST_SHARE = 0.75
"""Below this fraction of a GPU preset's `n_envs` or timesteps, the CPU preset learns better."""
_BATCH_SIZES = ("batch_size", "aux_batch_size")
_RULE_OUT_GPU_PRESET = (
    "obs_differences",
    "rnn",
    "layer_norm",
    "residual_blocks",
    "use_sde",
    "batch_episodes",
    "total_episodes",
)
_ROLLOUT_AND_REWARD_SETTINGS = ("n_envs", "n_steps", "reward_scale", "env_wrapper")


def _look_up(tables: Tables, algo: str, env_id: str, given: Mapping[str, Any]) -> Preset:
    env_id = "CartPole-v1" if env_id == "CartPole-v0" else env_id
    variant = given.get("variant", "") if algo == "ppo" else ""
    preset = tables.get(variant if variant in PRESETS else algo, {}).get(env_id, NO_PRESET)
    if preset.fallback and any(given.get(name) for name in _ROLLOUT_AND_REWARD_SETTINGS):
        return preset.fallback
    return preset


def suits_gpu_preset(algo: str, env_id: str, given: Mapping[str, Any], ranks: int) -> bool:
    """Whether there is a GPU preset, and it is worth using with the user's settings, `given`.

    A GPU preset has many environment instances and few updates. It is therefore only faster if the
    environments step on the GPU, and it only learns with about the `n_envs` and timesteps that it
    was tuned for.
    """
    preset = _look_up(GPU_PRESETS, algo, env_id, given)
    if preset is NO_PRESET or not given.get("preset", True):
        return False
    if given.get("frame_stack", 1) > 1 or any(given.get(name) for name in _RULE_OUT_GPU_PRESET):
        return False
    if isinstance(given.get("train_freq"), tuple):  # It counts the episodes of one instance.
        return False
    envs, timesteps = given.get("n_envs", math.inf) * ranks, given.get("total_timesteps")
    has_enough_envs = envs >= LEAST_SHARE * preset.settings["n_envs"]
    return has_enough_envs and (timesteps is None or timesteps >= LEAST_SHARE * preset.timesteps)


def _divide_among_ranks(preset: Preset, ranks: int) -> Preset:
    """Divides `n_envs` and the batch sizes among MPI ranks: a preset is tuned for their totals."""
    total, envs = preset.settings, preset.settings["n_envs"]
    rank_envs = math.ceil(envs / ranks)
    sizes = {name: total[name] * rank_envs // envs for name in _BATCH_SIZES if name in total}
    return Preset(preset.timesteps, {**total, "n_envs": rank_envs, **sizes})


def _scale_batch_for_gpu(preset: Preset, given: Mapping[str, Any]) -> Preset:
    """Grows an on-policy `batch_size` with `n_envs`, to keep the number of minibatches the same.

    On a GPU, each minibatch has a fixed cost.
    """
    tuned = preset.settings
    if "batch_size" not in tuned or "buffer_size" in tuned:
        return preset
    envs = given.get("n_envs", tuned["n_envs"])
    batch = tuned["batch_size"] * envs // tuned["n_envs"]
    rollout_samples = envs * (given.get("n_steps") or tuned["n_steps"])
    batch = max(tuned["batch_size"], min(batch, rollout_samples))
    return Preset(preset.timesteps, {**tuned, "batch_size": batch})


def find_preset(
    algo: str,
    env_id: str | None,
    given: Mapping[str, Any],
    ranks: int = 1,
    *,
    on_gpu: bool = False,
    tables: Tables = PRESETS,
) -> Preset:
    """The preset for each MPI rank of a run, adjusted to the user's settings, `given`."""
    if env_id is None or not given.get("preset", True):
        return NO_PRESET
    if (preset := _look_up(tables, algo, env_id, given)) is NO_PRESET:
        return preset
    preset = _divide_among_ranks(preset, ranks)
    settings = dict((_scale_batch_for_gpu(preset, given) if on_gpu else preset).settings)
    if given.get("desired_kl") is not None and isinstance(settings["learning_rate"], str):
        # `desired_kl` adapts the learning rate, so the rate cannot also follow a schedule.
        settings["learning_rate"] = settings["learning_rate"].removeprefix("lin_")
    # Each worker process needs an environment instance.
    settings["n_envs"] = max(settings["n_envs"], given.get("env_workers", 0))
    if "recompute_advantage" in settings:
        without_preset = PPOSettings(**{"n_envs": settings["n_envs"], **given})
        if without_preset.separate_critic:  # It does not learn between the actor's epochs.
            del settings["recompute_advantage"]
    if given.get("variant") == "kl_penalty":
        settings.pop("clip_range", None)
    if given.get("batch_episodes") is not None:
        settings.pop("n_steps", None)
    if isinstance(given.get("train_freq"), tuple):
        # Training after whole episodes needs one instance, and the preset's number of gradient
        # steps is tuned for a few environment steps.
        settings |= {"n_envs": 1, "gradient_steps": -1}
    return Preset(preset.timesteps, settings)
