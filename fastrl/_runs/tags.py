"""Metrics under the names that Stable-Baselines3 logs them by."""

from collections.abc import Mapping
from typing import Any

_TAGS = {
    "timesteps": "time/total_timesteps",
    "seconds": "time/time_elapsed",
    "collect_seconds": "time/collect_seconds",
    "update_seconds": "time/update_seconds",
    "communication_seconds": "time/communication_seconds",
    "steps_per_second": "time/fps",
    "updates": "time/iterations",
    "episodes": "time/episodes",
    "episode_return": "rollout/ep_rew_mean",
    "episode_length": "rollout/ep_len_mean",
    "policy_loss": "train/policy_gradient_loss",
    "entropy": "train/entropy_loss",
    "surrogate": "train/policy_objective",
    "kl": "train/kl_divergence_loss",
    "eval_return_mean": "eval/mean_reward",
    "eval_return_std": "eval/std_reward",
    "eval_length_mean": "eval/mean_ep_length",
}


def tag_of(name: str) -> str:
    return _TAGS.get(name) or (name if "/" in name else f"train/{name}")


def tagged(report: Mapping[str, Any]) -> dict[str, Any]:
    """Its entropy_loss is the entropy's negative."""
    return {
        tag_of(name): -value if name == "entropy" and value is not None else value
        for name, value in report.items()
    }
