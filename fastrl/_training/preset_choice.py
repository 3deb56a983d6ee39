"""Chooses between an environment's preset for the CPU and its preset for a GPU."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fastrl._config.preset_tables import GPU_PRESETS, PRESETS, Preset
from fastrl._config.presets import LEAST_SHARE, find_preset, suits_gpu_preset
from fastrl._envs.make import choose_env_factory
from fastrl._models.device_choice import asks_for_usable_gpu
from fastrl._utils.errors import log


class PresetChoice(NamedTuple):
    preset: Preset
    is_for_gpu: bool

    def warn_if_too_short(self, timesteps: int | None) -> None:
        """The budget that `learn` is given comes too late to decide which preset is taken."""
        if self.is_for_gpu and timesteps and timesteps < LEAST_SHARE * self.preset.timesteps:
            log.warning(
                f"the GPU preset is tuned for {self.preset.timesteps:,} timesteps, and"
                f" {timesteps:,} may be too few to learn. To take the CPU's preset, which needs"
                " fewer, pass total_timesteps= when making the agent"
            )


def choose_preset(algo: str, env: Any, given: Mapping[str, Any], ranks: int) -> PresetChoice:
    """`env` has been through `resolve`, and `given` through `parse_for`."""
    env_id = env if isinstance(env, str) else None
    on_gpu = asks_for_usable_gpu(given)
    is_for_gpu = (
        on_gpu
        and env_id is not None
        and suits_gpu_preset(algo, env_id, given, ranks)
        and choose_env_factory(env_id, given).backend == "native"
    )
    tables = GPU_PRESETS if is_for_gpu else PRESETS
    preset = find_preset(algo, env_id, given, ranks, on_gpu=on_gpu, tables=tables)
    return PresetChoice(preset, is_for_gpu)
