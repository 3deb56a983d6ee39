"""Each algorithm's built-in search space, written as a space's file would have it.

The ranges hold the presets and most of the RL Zoo's values. They leave out what would make one
trial many times as costly as another: the networks' sizes, and the off-policy algorithms' number of
gradient steps for each environment step.
"""

from collections.abc import Collection, Mapping
from typing import Any

_FEWEST_ROLLOUTS = 10


def _log(low: float, high: float, **more: bool) -> dict[str, Any]:
    return {"low": low, "high": high, "log": True, **more}


def _powers_of_two(low: int, high: int) -> dict[str, Any]:
    return {"low": low, "high": high, "power_of_two": True}


def _near_one(low: float, high: float) -> dict[str, Any]:
    return {"low": low, "high": high, "near_one": True}


_EVERY_ALGORITHM = {"gamma": _near_one(0.9, 0.999), "normalize_obs": [False, True]}
_ON_POLICY = {
    **_EVERY_ALGORITHM,
    "gae_lambda": _near_one(0.7, 0.99),
    "n_envs": _powers_of_two(8, 64),
    "n_steps": _powers_of_two(32, 256),
    "learning_rate": _log(1e-4, 1e-2, decay=True),
    "ent_coef": _log(1e-4, 0.05),
    "log_std_init": {"low": -1.5, "high": 0.5},
    "normalize_value": [False, True],
}
_PPO = {
    **_ON_POLICY,
    "batch_size": _powers_of_two(128, 1024),
    "n_epochs": {"low": 2, "high": 6},
    "clip_range": {"low": 0.1, "high": 0.4},
}
_A2C = {
    **_ON_POLICY,
    "n_steps": _powers_of_two(8, 64),
    "vf_coef": _log(0.25, 2),
    "normalize_advantage": [False, True],
}
_PPG = {
    **_PPO,
    "n_epochs": {"low": 1, "high": 4},
    "n_policy_updates": _powers_of_two(4, 32),
    "n_aux_epochs": {"low": 1, "high": 6},
}
_TRPO = {
    **_ON_POLICY,
    "learning_rate": _log(3e-4, 1e-2),
    "target_kl": _log(0.003, 0.1, decay=True),
    "cg_damping": _log(0.01, 0.3),
    "n_critic_updates": {"low": 2, "high": 10},
}
_OFF_POLICY = {
    **_EVERY_ALGORITHM,
    "learning_rate": _log(1e-4, 5e-3, decay=True),
    "reward_scale": _log(0.02, 1),
}
_ACER = {
    **_OFF_POLICY,
    "n_envs": _powers_of_two(8, 64),
    "n_steps": _powers_of_two(8, 64),
    "ent_coef": _log(1e-4, 0.05),
    "replay_ratio": {"low": 1, "high": 4},
    "use_rms_prop": [False, True],
}
_TD_LEARNING = {**_OFF_POLICY, "batch_size": _powers_of_two(64, 256), "n_steps": _log(1, 10)}
_SAC = {**_TD_LEARNING, "tau": _log(0.002, 0.08), "ent_coef": ["auto", "auto_0.3", "auto_0.03"]}
_DDPG = {**_TD_LEARNING, "tau": _log(0.002, 0.08), "noise_std": _log(0.05, 1)}
_DQN = {
    **_TD_LEARNING,
    "batch_size": _powers_of_two(32, 256),
    "target_update_interval": _log(100, 10_000),
    "exploration_fraction": {"low": 0.05, "high": 0.5},
    "exploration_final_eps": _log(0.01, 0.2),
    "double_q": [False, True],
}

BUILTIN_SPACES: dict[str, dict[str, Any]] = {
    "ppo": _PPO,
    "a2c": _A2C,
    "ppg": _PPG,
    "trpo": _TRPO,
    "npg": {**_TRPO, "target_kl": _log(0.003, 0.05, decay=True)},
    "acer": _ACER,
    "ddpg": _DDPG,
    "td3": {**_DDPG, "target_policy_noise": {"low": 0.05, "high": 0.4}},
    "sac": _SAC,
    "tqc": {**_SAC, "top_quantiles_to_drop_per_net": {"low": 0, "high": 4}},
    "dqn": _DQN,
    "qrdqn": {**_DQN, "n_quantiles": _powers_of_two(8, 64)},
}


def builtin_space(algo: str, left_out: Collection[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The algorithm's space without `left_out`, for trials that have the `given` settings.

    Training ends on a whole rollout, so on a short budget a long rollout would get more steps than
    the other trials. The range of `n_steps` is cut to avoid that.
    """
    table = {name: own for name, own in BUILTIN_SPACES[algo].items() if name not in left_out}
    steps, budget = table.get("n_steps", {}), given.get("total_timesteps")
    if steps.get("power_of_two") and budget:
        most_envs = table["n_envs"]["high"] if "n_envs" in table else given.get("n_envs", 1)
        high = steps["high"]
        while high > steps["low"] and _FEWEST_ROLLOUTS * most_envs * high > budget:
            high //= 2
        table["n_steps"] = _powers_of_two(steps["low"], high)
    return table
