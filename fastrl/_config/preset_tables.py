"""The presets' values. docs/benchmarks.md says where they are from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Preset:
    """Tuned settings, and the `timesteps` that they are tuned for: `fastrl train`'s default."""

    timesteps: int
    settings: Mapping[str, Any]
    fallback: "Preset | None" = field(default=None, compare=False)
    """A less sensitive preset, for users who change the rollout's size or the rewards' units."""


Table = Mapping[str, tuple[float | str | None, ...]]
"""One row for each setting, and one column for each environment in `_IDS`.

`None` leaves a setting out. A row named `lin_NAME` gives `NAME` a schedule that falls to 0.
"""

# fmt: off
_IDS = (
    "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0",
    "LunarLander-v3", "LunarLanderContinuous-v3",
)
# The lander's column is the fallback of `_PPO_ON_LANDER`.
_PPO: Table = {
    "timesteps":         (51_200,  204_800, 204_800, 409_600, 204_800, 491_520,   983_040),
    "n_envs":            (32,      32,      64,      32,      32,      32,        32),
    "n_steps":           (64,      128,     32,      64,      256,     128,       256),
    "batch_size":        (256,     128,     256,     128,     1024,    256,       256),
    "n_epochs":          (4,       2,       2,       3,       4,       4,         3),
    "lin_learning_rate": (2e-3,    5e-3,    3e-3,    6e-3,    1.2e-3,  3e-3,      3e-3),
    "gamma":             (0.998,   0.98,    0.996,   0.998,   0.998,   0.997,     0.997),
    "gae_lambda":        (0.97,    0.82,    0.96,    0.86,    0.96,    0.96,      0.96),
    "ent_coef":          (0.01,    0.02,    0.02,    0.02,    0.003,   0.007,     0.01),
    "clip_range":        (0.2,     0.24,    0.2,     0.22,    0.2,     0.25,      0.22),
    "vf_coef":           (1.3,     1.1,     1.2,     1.1,     0.5,     1.0,       0.7),
    "log_std_init":      (None,    0.5,     None,    None,    0.0,     None,      -0.3),
}
_KL_PENALTY: Table = {
    **_PPO,
    "timesteps":         (51_200,  204_800, 204_800, 409_600, 204_800, 983_040,   983_040),
    "n_envs":            (32,      32,      64,      32,      32,      64,        32),
    "batch_size":        (256,     128,     256,     128,     1024,    512,       256),
    "ent_coef":          (0.01,    0.02,    0.02,    0.02,    0.003,   0.04,      0.01),
    "kl_penalty_target": (0.01,    0.01,    0.01,    0.01,    0.01,    0.02,      0.01),
}
_PPG: Table = {
    **_PPO,
    "timesteps":         (102_400, 204_800, 204_800, 409_600, 204_800, 491_520,   983_040),
    "n_epochs":          (2,       2,       2,       3,       4,       4,         3),
    "clip_range":        (0.1,     0.24,    0.2,     0.22,    0.2,     0.25,      0.22),
    "n_policy_updates":  (4,       8,       8,       8,       8,       8,         8),
}
# This entropy bonus rises during training. With less, A2C often settles on a slow route up
# MountainCar's hill.
_RISING = "lin_0.08_0.16"
_A2C: Table = {
    "timesteps":           (204_800, 1_638_400, 409_600, 1_228_800, 409_600, 1_966_080, 4_915_200),
    "n_envs":              (32,      32,        32,      16,        32,      32,        32),
    "n_steps":             (16,      16,        8,       8,         64,      16,        64),
    "lin_learning_rate":   (2e-3,    2e-3,      2e-3,    4e-3,      1e-3,    3e-3,      3e-3),
    "gamma":               (0.998,   0.97,      0.996,   0.998,     0.998,   0.998,     0.995),
    "gae_lambda":          (0.97,    0.8,       0.96,    0.95,      0.96,    0.96,      0.98),
    "ent_coef":            (0.003,   0.003,     0.005,   _RISING,   0.003,   0.015,     None),
    "lin_ent_coef":        (None,    None,      None,    None,      None,    None,      0.02),
    "vf_coef":             (1.3,     1.1,       1.2,     2.0,       0.5,     2.0,       2.0),
    "log_std_init":        (None,    None,      None,    None,      None,    None,      -0.3),
    "normalize_advantage": (True,    False,     True,    True,      True,    True,      True),
}
_TRPO: Table = {
    "timesteps":         (102_400, 409_600, 204_800, 409_600, 409_600, 1_474_560, 1_474_560),
    "n_envs":            (32,      32,      64,      32,      32,      64,        32),
    "n_steps":           (64,      128,     32,      64,      256,     128,       256),
    "lin_target_kl":     (0.02,    0.01,    0.02,    0.02,    0.01,    0.02,      0.012),
    "cg_damping":        (0.05,    0.1,     0.05,    0.05,    0.05,    0.05,      0.05),
    "learning_rate":     (3e-3,    3e-3,    3e-3,    3e-3,    3e-3,    None,      3e-3),
    "lin_learning_rate": (None,    None,    None,    None,    None,    3e-3,      None),
    "gamma":             (0.998,   0.98,    0.996,   0.998,   0.998,   0.997,     0.997),
    "gae_lambda":        (0.97,    0.82,    0.96,    0.86,    0.96,    0.9,       0.96),
    "ent_coef":          (0.0,     0.01,    0.0,     0.0,     0.01,    0.04,      0.008),
    "log_std_init":      (None,    0.5,     None,    None,    0.5,     None,      -0.3),
}
_PPO_ON_GPU: Table = {
    "timesteps":         (327_680, 524_288, 163_840, 1_146_880, 393_216, 1_179_648, 2_654_208),
    "n_envs":            (512,     512,     512,     512,       512,     1024,      1024),
    "n_steps":           (16,      16,      8,       16,        32,      12,        24),
    "batch_size":        (2048,    2048,    2048,    2048,      2048,    2048,      2048),
    "n_epochs":          (4,       6,       4,       8,         4,       6,         6),
    "lin_learning_rate": (5e-3,    6e-3,    0.01,    0.01,      2e-3,    0.011,     6e-3),
    "gamma":             (0.998,   0.98,    0.99,    0.998,     0.998,   0.997,     0.996),
    "gae_lambda":        (0.97,    0.82,    0.95,    0.86,      0.96,    0.965,     0.965),
    "ent_coef":          (0.01,    0.01,    0.01,    0.02,      0.003,   None,      None),
    "lin_ent_coef":      (None,    None,    None,    None,      None,    0.012,     0.02),
    "clip_range":        (0.2,     0.25,    0.25,    0.25,      0.25,    0.3,       0.3),
    "vf_coef":           (1.0,     1.0,     1.0,     1.0,       0.5,     0.8,       0.8),
    "max_grad_norm":     (None,    None,    None,    None,      None,    0.3,       0.3),
    "log_std_init":      (None,    0.5,     None,    None,      0.5,     None,      0.0),
}
_A2C_ON_GPU: Table = {
    "timesteps":         (819_200, 4_915_200, 491_520, 3_276_800, 1_638_400, 9_175_040, 13_107_200),
    "n_envs":            (512,     512,       512,     512,       512,       512,       512),
    "n_steps":           (8,       16,        8,       8,         32,        32,        32),
    "lin_learning_rate": (2e-3,    5e-3,      5e-3,    2e-3,      5e-4,      6e-3,      3e-3),
    "gamma":             (0.99,    0.95,      0.99,    0.998,     0.9995,    0.998,     0.99),
    "gae_lambda":        (0.95,    0.8,       0.95,    0.86,      0.99,      0.96,      0.97),
    "ent_coef":          (0.003,   0.003,     0.003,   0.005,     0.003,     None,      0.005),
    "lin_ent_coef":      (None,    None,      None,    None,      None,      0.03,      None),
    "vf_coef":           (1.0,     1.0,       1.0,     1.1,       0.5,       2.0,       2.0),
    "log_std_init":      (None,    0.5,       None,    None,      0.4,       None,      0.0),
}
# fmt: on
_NORMALIZED = {"normalize_obs": True, "normalize_value": True}


def _presets(table: Table, **shared: Any) -> dict[str, Preset]:
    presets = {}
    for column, env_id in enumerate(_IDS):
        settings: dict[str, Any] = {}
        for name, row in table.items():
            if (value := row[column]) is not None:
                is_schedule = name.startswith("lin_")
                settings[name.removeprefix("lin_")] = f"lin_{value}" if is_schedule else value
        timesteps = settings.pop("timesteps")
        presets[env_id] = Preset(timesteps, settings | shared)
    return presets


_TRPO_AND_NPG = _presets(
    _TRPO,
    **_NORMALIZED,
    batch_size=256,
    n_critic_updates=4,
    cg_max_steps=10,
    sub_sampling_factor=4,
)
# fmt: off
_PENDULUM = {
    "n_envs": 1, "net_arch": (64, 64), "batch_size": 100, "buffer_size": 200_000,
    "learning_starts": 500, "gamma": 0.98, "tau": 0.02,
}
_NOISY_PENDULUM = {**_PENDULUM, "noise_std": 0.2}
_OFF_POLICY_BASE = {
    "net_arch": (64, 64), "batch_size": 128, "gradient_steps": 2, "normalize_obs": True,
    "buffer_size": 200_000, "report_steps": 8000,
}
_LANDER = {**_OFF_POLICY_BASE, "n_envs": 32, "learning_starts": 16_000, "tau": 0.05}
_NOISY_LANDER = {
    **_LANDER, "n_steps": 6, "learning_rate": "lin_0.001", "critic_learning_rate": "lin_0.002",
    "noise_std": 0.4,
}
_MOUNTAIN_CAR = {
    **_OFF_POLICY_BASE, "n_envs": 8, "learning_starts": 0, "n_steps": 4, "tau": 0.03,
    "learning_rate": "lin_0.001", "noise_type": "ornstein-uhlenbeck",
}
_ACER = {"n_envs": 32, "replay_ratio": 2, "use_rms_prop": False, "normalize_obs": True}
_SMALL_ACER = {
    **_ACER, "n_steps": 16, "learning_rate": "lin_0.003", "reward_scale": 0.03,
    "report_steps": 5120,
}
_DQN = {
    "n_envs": 32, "train_freq": 2, "gradient_steps": 4, "batch_size": 128, "buffer_size": 200_000,
    "learning_starts": 3200, "target_update_interval": 640, "double_q": True, "normalize_obs": True,
    "learning_rate": "lin_0.002", "exploration_fraction": 0.3, "exploration_final_eps": 0.02,
    "report_steps": 6400,
}
_DQN_PRESETS = {
    "CartPole-v1": Preset(96_000, {**_DQN, "n_steps": 16, "reward_scale": 0.03, "gamma": 0.995}),
    "Acrobot-v1": Preset(96_000, {**_DQN, "n_steps": 10, "reward_scale": 0.03}),
    # Random actions never swing the car up. A changing greedy policy does, most surely with tanh.
    "MountainCar-v0": Preset(256_000, {
        **_DQN, "n_steps": 10, "reward_scale": 0.05, "buffer_size": 50_000, "learning_starts": 0,
        "target_update_interval": 1280, "learning_rate": "lin_0.004", "activation": "tanh",
        "ortho_init": True, "exploration_initial_eps": 0.1, "exploration_final_eps": 0.01,
        "exploration_fraction": 0.5,
    }),
    "LunarLander-v3": Preset(512_000, {
        **_DQN, "n_steps": 8, "reward_scale": 0.05, "gradient_steps": 2, "gamma": 0.995,
        "target_update_interval": 1280,
    }),
}
# Independent noise at each step seldom swings the car up, and gSDE's does.
_SAC_MOUNTAIN_CAR = Preset(65_536, {
    **_OFF_POLICY_BASE, "n_envs": 16, "learning_starts": 0, "n_steps": 4, "tau": 0.03,
    "learning_rate": "lin_0.001", "gamma": 0.999, "ent_coef": 0.1, "train_freq": 32,
    "gradient_steps": 48, "use_sde": True, "use_expln": True, "log_std_init": -1.0,
    "report_steps": 8192,
})
_SAC_PENDULUM = {**_PENDULUM, "learning_rate": 2e-3, "ent_coef": "auto_0.3"}
_OFF_POLICY = {
    "ddpg": {
        "Pendulum-v1": Preset(16_000, {**_NOISY_PENDULUM, "learning_rate": "lin_0.002"}),
        "MountainCarContinuous-v0": Preset(120_000, {**_MOUNTAIN_CAR, "noise_std": 0.5}),
        "LunarLanderContinuous-v3": Preset(960_000, _NOISY_LANDER),
    },
    "td3": {
        "Pendulum-v1": Preset(20_000, {**_NOISY_PENDULUM, "learning_rate": "lin_0.003"}),
        "MountainCarContinuous-v0": Preset(120_000, {**_MOUNTAIN_CAR, "noise_std": 1.0}),
        "LunarLanderContinuous-v3": Preset(1_280_000, _NOISY_LANDER),
    },
    "sac": {
        "Pendulum-v1": Preset(12_000, _SAC_PENDULUM),
        "MountainCarContinuous-v0": _SAC_MOUNTAIN_CAR,
        "LunarLanderContinuous-v3": Preset(960_000, {
            **_LANDER, "n_steps": 5, "learning_rate": "lin_0.002", "ent_coef": "auto_0.3",
            "target_entropy": -1,
        }),
    },
    "tqc": {
        "Pendulum-v1": Preset(12_000, {
            **_SAC_PENDULUM, "n_quantiles": 12, "top_quantiles_to_drop_per_net": 1,
        }),
        "LunarLanderContinuous-v3": Preset(480_000, {
            **_LANDER, "n_steps": 8, "learning_rate": "lin_0.002", "ent_coef": "auto_0.03",
            "target_entropy": -1, "gradient_steps": 1, "gamma": 0.995, "reward_scale": 0.1,
            "n_quantiles": 12, "top_quantiles_to_drop_per_net": 1,
        }),
    },
    "qrdqn": {
        env_id: Preset(preset.timesteps, {**preset.settings, "n_quantiles": 8})
        for env_id, preset in _DQN_PRESETS.items()
    },
    "acer": {
        **dict.fromkeys(("CartPole-v1", "Acrobot-v1"), Preset(204_800, _SMALL_ACER)),
        # With Adam or the trust region, some seeds settle on a slow route.
        "MountainCar-v0": Preset(819_200, {
            **_SMALL_ACER, "n_envs": 16, "n_steps": 8, "replay_ratio": 0.5, "trust_region": None,
            "use_rms_prop": True, "learning_rate": "lin_0.002", "max_grad_norm": 0.5,
            "gamma": 0.998, "ent_coef": "lin_0.02_0.04",
        }),
        "LunarLander-v3": Preset(1_638_400, {
            **_ACER, "n_steps": 32, "learning_rate": "lin_0.005", "reward_scale": 0.05,
            "ent_coef": 0.003, "report_steps": 10_240,
        }),
    },
}
_TAXI = Preset(307_200, {
    "n_envs": 32, "n_steps": 64, "batch_size": 256, "n_epochs": 4, "learning_rate": "lin_0.01",
    "ent_coef": 0.02, "net_arch": [64], "normalize_value": True,
})
_SIMPLE_SPREAD = Preset(307_200, {
    "n_envs": 32, "n_steps": 25, "batch_size": 240, "n_epochs": 8, "learning_rate": "lin_0.002",
    "gamma": 0.9, "gae_lambda": 0.8, "ent_coef": 0.01, "net_arch": [128, 128],
    "activation": "relu", "normalize_obs": True, "normalize_value": True,
})
_PPO_PRESETS = _presets(_PPO, **_NORMALIZED)
_PPO_ON_LANDER = Preset(540_672, {
    **_NORMALIZED, "n_envs": 128, "n_steps": 32, "batch_size": 128, "n_epochs": 2,
    "learning_rate": "lin_0.004", "gamma": 0.996, "gae_lambda": 0.955, "ent_coef": "lin_0.012",
    "clip_range": 0.24, "vf_coef": 4.0, "max_grad_norm": 0.6,
    # These two make a bad seed rarer. The cost of each step discourages hovering, and the clip
    # keeps the final reward of 100 or -100 from dominating a minibatch.
    "reward_shift": -0.08, "reward_clip": 40.0,
}, fallback=_PPO_PRESETS["LunarLander-v3"])


def _on_mujoco(timesteps: int, **tasks: Mapping[str, Any]) -> dict[str, Preset]:
    return {
        f"{task}-v{version}": Preset(timesteps, settings)
        for task, settings in tasks.items()
        for version in (4, 5)
    }


# With wider noise, or with means that may leave the action bounds, HalfCheetah often settles on a
# slow gait.
_LOCOMOTION_PPO = {
    "n_envs": 4, "n_steps": 512, "batch_size": 128, "learning_rate": "lin_0.0005",
    "gae_lambda": 0.92, "log_std_init": -0.7, "bounds_loss_coef": 0.01,
    "recompute_advantage": True, "normalize_obs": True, "normalize_reward": True,
}
_LOCOMOTION_TRPO = {
    **_NORMALIZED, "n_envs": 4, "n_steps": 512, "target_kl": "lin_0.02", "cg_max_steps": 10,
    "batch_size": 256, "n_critic_updates": 5, "gae_lambda": 0.92, "log_std_init": -1.0,
    "bounds_loss_coef": 1.0,
}
_PPO_ON_HOPPER = _on_mujoco(
    614_400,
    Hopper={
        "n_envs": 4, "n_steps": 512, "learning_rate": "lin_0.0006", "gamma": 0.995,
        "log_std_init": 0.0, "normalize_obs": True, "normalize_reward": True,
    },
)
_PPO_ON_MUJOCO = _PPO_ON_HOPPER | _on_mujoco(
    999_424,
    # With the default 64-64 tanh networks, about half the seeds stay under 5,000.
    HalfCheetah={
        **_LOCOMOTION_PPO, "net_arch": (128, 128), "activation": "relu", "gamma": 0.98,
        "learning_rate": "lin_0.0004", "ent_coef": "lin_0.004",
    },
    Walker2d={**_LOCOMOTION_PPO, "gamma": 0.995, "gae_lambda": 0.9, "log_std_init": -0.4},
    Ant={**_LOCOMOTION_PPO, "learning_rate": "lin_0.0004", "log_std_init": -1.3},
)
_TRPO_ON_MUJOCO = _on_mujoco(
    999_424,
    Hopper={
        **_LOCOMOTION_TRPO, "gamma": 0.995, "gae_lambda": 0.95, "log_std_init": -0.5,
        "bounds_loss_coef": 0.0,
    },
    HalfCheetah={**_LOCOMOTION_TRPO, "n_steps": 256, "gamma": 0.98, "ent_coef": "lin_0.01"},
    Walker2d={
        **_LOCOMOTION_TRPO, "target_kl": "lin_0.04", "cg_max_steps": 15, "cg_damping": 0.03,
        "n_critic_updates": 10, "learning_rate": "lin_0.001", "gamma": 0.995, "gae_lambda": 0.9,
        "log_std_init": -0.4, "bounds_loss_coef": 0.1,
    },
)
_SAC_ON_MUJOCO = _on_mujoco(
    1_000_000,
    HalfCheetah={
        "n_envs": 4, "learning_starts": 10_000, "learning_rate": "lin_0.0012", "tau": 0.01,
    },
)
_PPO_ON_PYTHON_ENVS = {
    **_PPO_ON_MUJOCO,
    # With narrower noise, the walker often settles on a slow gait.
    "BipedalWalker-v3": Preset(999_424, {
        **_LOCOMOTION_PPO, "n_envs": 8, "gae_lambda": 0.95, "log_std_init": -0.1,
        "ent_coef": "lin_0.004", "reward_clip": 10.0,
    }),
    **dict.fromkeys(("Taxi-v3", "Taxi-v4"), _TAXI),
    **dict.fromkeys(("mpe/simple_spread-v4", "mpe2:mpe/simple_spread-v4"), _SIMPLE_SPREAD),
    "classic/tictactoe-v3": Preset(204_800, {
        "n_envs": 128, "n_steps": 16, "batch_size": 256, "n_epochs": 6, "gamma": 1.0,
        "learning_rate": "lin_0.002", "ent_coef": 0.15, "net_arch": [128, 128],
        "activation": "relu",
    }),
}
# "atari" stands for every game that gets the standard preprocessing. The settings are the RL Zoo's.
_PPO_ON_ATARI = {"atari": Preset(10_000_000, {
    "n_envs": 8, "n_steps": 128, "n_epochs": 4, "batch_size": 256, "learning_rate": "lin_0.00025",
    "clip_range": "lin_0.1", "vf_coef": 0.5, "ent_coef": 0.01, "net_arch": (),
})}
_DQN_ON_ATARI = {"atari": Preset(10_000_000, {
    "n_envs": 1, "buffer_size": 100_000, "learning_rate": 1e-4, "batch_size": 32,
    "learning_starts": 100_000, "target_update_interval": 1000, "exploration_fraction": 0.1,
    "exploration_final_eps": 0.01, "net_arch": (),
})}
# The keys are algorithms, or variants of PPO.
PRESETS = {
    "ppo": _PPO_PRESETS | {"LunarLander-v3": _PPO_ON_LANDER} | _PPO_ON_PYTHON_ENVS | _PPO_ON_ATARI,
    "kl_penalty": _presets(_KL_PENALTY, **_NORMALIZED),
    # The proximal policy lags by 8 gradient steps, not by a whole update, so the range is narrower.
    "ewma": _presets(_PPO, **_NORMALIZED, clip_range=0.05),
    "ppg": _presets(_PPG, **_NORMALIZED, n_aux_epochs=2, aux_batch_size=512),
    "a2c": _presets(_A2C, **_NORMALIZED),
    "trpo": _TRPO_AND_NPG | _TRPO_ON_MUJOCO,
    "npg": _TRPO_AND_NPG,
    **_OFF_POLICY,
    "sac": _OFF_POLICY["sac"] | _SAC_ON_MUJOCO,
    "dqn": _DQN_PRESETS | _DQN_ON_ATARI,
}
# On a GPU, a rollout's time depends on `n_steps` and hardly on `n_envs`, and each minibatch has a
# fixed cost. These presets therefore have many environment instances and large minibatches.
GPU_PRESETS = {
    "ppo": _presets(_PPO_ON_GPU, **_NORMALIZED),
    "a2c": _presets(_A2C_ON_GPU, **_NORMALIZED, normalize_advantage=True),
}
