"""Chooses between an environment's presets for the CPU and a GPU, and says what that sets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fastrl._config.base import MACHINE_SETTINGS
from fastrl._config.preset_tables import GPU_PRESETS, PRESETS, Preset
from fastrl._config.presets import LEAST_SHARE, find_preset, suits_gpu_preset
from fastrl._config.registry import ALGORITHM_SETTINGS, parse_for
from fastrl._envs.gym.atari import gets_preprocessing
from fastrl._envs.make import choose_env_factory
from fastrl._models.device_choice import asks_for_usable_gpu
from fastrl._utils.errors import log

# These say what to train, on what, where and for how long. Passing one is not tuning.
_NOT_HYPERPARAMETERS = (
    *MACHINE_SETTINGS,
    *("preset", "seed", "total_timesteps", "total_episodes", "env_backend", "net_backend"),
    *("env_kwargs", "max_episode_steps", "state_key", "save_replay", "report_steps", "variant"),
    *("env_wrapper", "atari_preprocessing"),
)


class PresetChoice(NamedTuple):
    preset: Preset
    is_for_gpu: bool

    def filled_in(self, algo: str, given: Mapping[str, Any]) -> str:
        """Lists the values other than defaults that the preset adds to the user's, `given`.

        The list is empty unless the user has tuned a hyperparameter. Someone who has done so may
        well expect the others to have their defaults.
        """
        if all(name in _NOT_HYPERPARAMETERS for name in given):
            return ""
        defaults, changes = ALGORITHM_SETTINGS[algo](), []
        for name, value in parse_for(algo, self.preset.settings).items():
            if name not in given and value != getattr(defaults, name):
                changes.append(f"{name}={list(value) if isinstance(value, tuple) else value}")
        return ", ".join(changes)

    def warn_of_filled_in(self, algo: str, given: Mapping[str, Any]) -> None:
        if "preset" not in given and (changes := self.filled_in(algo, given)):
            log.warning(
                f"the environment's {'GPU preset' if self.is_for_gpu else 'preset'} filled in the"
                f" settings that you left out: {changes}. Pass preset=False to get the defaults"
                " instead, or preset=True to keep these without this warning"
            )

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
    if gets_preprocessing(env, given):
        env_id = "atari"  # All the games share their presets, which suit only preprocessed frames.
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
