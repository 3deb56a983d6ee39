"""An agent's settings as its user reads them, and which of them may change between updates."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fastrl._config.base import AgentSettings
from fastrl._config.fields import names_of
from fastrl._config.off_policy import OffPolicySettings, QLearningSettings
from fastrl._config.schedules import Code, Linear
from fastrl._utils.errors import FastRLError

BUDGET = ("total_timesteps", "total_episodes")
_READ_IN_EACH_UPDATE = (
    *("learning_rate", "critic_learning_rate", "weight_decay", "gamma", "gae_lambda"),
    *("ent_coef", "vf_coef", "clip_range", "clip_range_vf", "normalize_advantage"),
    *("batch_size", "critic_batch_size", "n_epochs", "n_critic_updates", "sequence_length"),
    *("target_kl", "adapt_every", "kl_penalty_target", "kl_penalty_hinge", "recompute_advantage"),
    *("n_aux_epochs", "aux_batch_size", "aux_learning_rate", "clone_coef"),
    *("cg_max_steps", "cg_damping", "sub_sampling_factor"),
    *("line_search_shrinking_factor", "line_search_max_iter"),
    *("learning_starts", "gradient_steps", "tau", "target_update_interval", "policy_delay"),
    *("target_policy_noise", "target_noise_clip", "ent_coef_learning_rate"),
    *("noise_type", "noise_std", "noise_theta", "noise_dt", "prioritized_replay_beta"),
    *("exploration_fraction", "exploration_initial_eps", "exploration_final_eps"),
    *("replay_ratio", "importance_clip", "trust_region", "average_decay"),
    *("promotion_games", "promotion_score"),
)
_READ_AS_THE_ALGORITHM_IS_MADE = (
    *("max_grad_norm", "critic_max_grad_norm", "rms_prop_eps", "bounds_loss_coef", "value_target"),
    *("desired_kl", "ewma_decay", "kl_penalty_init", "kl_penalty_min", "kl_penalty_max"),
    *("target_entropy", "top_quantiles_to_drop_per_net", "double_q", "n_sampled_goal"),
)


def python_values(settings: AgentSettings) -> dict[str, Any]:
    """Every setting, in a form that the agent's class would accept again."""
    values = {name: getattr(settings, name) for name in names_of(type(settings))}
    for name, value in values.items():
        if isinstance(value, Code) and value.function is not None:
            values[name] = value.function
        elif isinstance(value, Code | Linear):
            values[name] = str(value)
    return values | {"env_kwargs": dict(settings.env_kwargs)}


def changeable(settings: AgentSettings) -> list[str]:
    names = {*BUDGET, *_READ_IN_EACH_UPDATE, *_READ_AS_THE_ALGORITHM_IS_MADE}
    if isinstance(settings, QLearningSettings):  # Elsewhere, it is the length of a rollout.
        names.add("n_steps")
    return [name for name in names_of(type(settings)) if name in names]


def needs_new_algorithm(settings: AgentSettings, changes: Mapping[str, Any]) -> bool:
    """Whether the algorithm has built something from a setting that is about to change."""
    built_in = set(_READ_AS_THE_ALGORITHM_IS_MADE)
    if isinstance(settings, OffPolicySettings):
        built_in |= {"batch_size", "n_steps"}
    if getattr(settings, "desired_kl", None) is not None:  # The adaptive rate starts from it.
        built_in.add("learning_rate")
    return not built_in.isdisjoint(changes) or restarts_temperature(changes)


def restarts_temperature(changes: Mapping[str, Any]) -> bool:
    """SAC's `auto` and `auto_START` say where the learned temperature starts."""
    return isinstance(changes.get("ent_coef"), str)


def is_current(settings: AgentSettings, name: str, value: Any) -> bool:
    """Whether a parsed value is the one that the agent has."""
    current = getattr(settings, name)
    if isinstance(value, Code) and isinstance(current, Code):
        return value.function is None or value.function == current.function
    # They are compared as text, since arrays in env_kwargs have no plain `==`.
    return repr(value) in (repr(current), repr(settings.resolved().get(name, current)))


def checked_changes(settings: AgentSettings, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of the parsed values that are new. It raises unless all can take effect."""
    changes = {name: v for name, v in given.items() if not is_current(settings, name, v)}
    if fixed := [name for name in changes if name not in changeable(settings)]:
        raise FastRLError(
            f"{' and '.join(fixed)} cannot change between updates: make a new agent, or save this"
            f" one and go on with fastrl.load(path, {fixed[0]}=...) if its weights still fit"
        )
    changed = dataclasses.replace(settings, **changes)
    if changed.network_spec != settings.network_spec:
        causes = [name for name in changes if "critic" in name]
        raise FastRLError(
            f"{' and '.join(causes)} would change whether the critic has its own optimiser, which"
            " is settled when an agent is made"
        )
    for name, value in changes.items():
        if isinstance(value, Code) and value.function is None:
            raise FastRLError(f"{name} must be the function itself, and not the word {value}")
    # A value of None may stand for a default that the settings have filled in.
    return {name: getattr(changed, name) for name in changes}


def apply_changes(settings: AgentSettings, changes: Mapping[str, Any]) -> None:
    """All the parts of an agent share one settings object, and only this function writes to it."""
    vars(settings).update(changes)
