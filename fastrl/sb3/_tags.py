"""Puts an agent's metrics under the tags that Stable-Baselines3 logs for the same algorithm."""

import math
from collections.abc import Mapping
from typing import Any

_SAME = ("learning_rate", "explained_variance", "std", "actor_loss")
_SAC = {"ent_coef": "ent_coef", "critic_loss": "value_loss"}
_METRIC_OF_TAG = {
    "ppo": {
        **{name: name for name in ("loss", "value_loss", "approx_kl", "clip_fraction")},
        "clip_range": "clip_range",
        "policy_gradient_loss": "policy_loss",
    },
    "a2c": {"policy_loss": "policy_loss", "value_loss": "value_loss"},
    "trpo": {
        "policy_objective": "surrogate",
        "kl_divergence_loss": "kl",
        "value_loss": "value_loss",
        "learning_rate": "critic_learning_rate",
    },
    "dqn": {"loss": "loss"},
    "qrdqn": {"loss": "loss"},
    "ddpg": {"critic_loss": "value_loss"},
    "td3": {"critic_loss": "value_loss"},
    "sac": _SAC,
    "tqc": _SAC,
}


def count_updates(algo: str, report: Mapping[str, Any], settings: Any) -> int:
    """What `train/n_updates` counts: PPO's epochs, A2C's and TRPO's rollouts, or gradient steps."""
    if algo in ("a2c", "trpo"):
        return 1
    steps = int(report.get("gradient_steps") or 0)
    if algo != "ppo":
        return steps
    if settings.target_kl is None:
        return int(settings.n_epochs)
    samples = settings.n_steps * settings.n_envs
    per_epoch = math.ceil(samples / (settings.batch_size or samples))
    return int(min(steps // per_epoch + 1, settings.n_epochs))


def train_tags(algo: str, report: Mapping[str, Any], settings: Any, actions: int) -> dict[str, Any]:
    """Returns the values of the section `train/`. `actions` is the size of an action."""
    metric_of = {name: name for name in _SAME} | _METRIC_OF_TAG[algo]
    values = {tag: report[name] for tag, name in metric_of.items() if name in report}
    values = {tag: math.nan if value is None else value for tag, value in values.items()}
    entropy = report.get("entropy")
    if algo in ("ppo", "a2c") and entropy is not None:
        values["entropy_loss"] = -entropy
    if algo == "trpo":
        values["is_line_search_success"] = 1.0 - report["step_skipped"]
    if algo in ("td3", "sac") and "critic_loss" in values:  # The agent's is the critics' mean.
        values["critic_loss"] *= settings.n_critics / (2 if algo == "sac" else 1)
    if values.get("ent_coef") and isinstance(settings.ent_coef, str) and entropy is not None:
        target = -actions if isinstance(settings.target_entropy, str) else settings.target_entropy
        values["ent_coef_loss"] = math.log(values["ent_coef"]) * (entropy - target)
    return values
