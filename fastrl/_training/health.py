"""Warnings for on-policy training that goes wrong without ever reaching NaN.

The checks read only the metrics that an update reports anyway, so they never wait for a GPU.
Off-policy algorithms have `DivergenceCheck` instead.
"""

import math
from collections.abc import Callable

import numpy as np
from gymnasium.spaces import Box

from fastrl._config.on_policy import OnPolicySettings
from fastrl._config.ppo import A2CSettings
from fastrl._config.trpo import NPGSettings, TRPOSettings
from fastrl._envs.spaces import Space
from fastrl._models.policy import Policy
from fastrl._training.callbacks import Report
from fastrl._utils.errors import log

# Adam moves each weight by about the learning rate in a step, so a critic that is wrong by a
# thousand needs a very long time to catch up. Pendulum's raw rewards give errors of about 100.
_LARGEST_VALUE_ERROR = 1000.0
# Updates usually aim at a KL divergence of about 0.01.
_LARGEST_KL = 1.0
_LARGEST_STD_OVER_SCALE = 100
# A2C measures no KL divergence, so it is judged by how far its first few steps move the policy.
_EARLY_UPDATES = 10
_LEAST_EARLY_ENTROPY_SHARE = 0.01
_LARGEST_EARLY_STD_FACTOR = 10


def _largest_bound(space: Space) -> float:
    """The size of the largest finite bound of a Box, or 0 if there is none."""
    if not isinstance(space, Box):
        return 0.0
    bounds = np.abs(np.array([space.low, space.high], dtype=float))
    return float(bounds[np.isfinite(bounds)].max(initial=0))


class HealthCheck:
    """Looks at each update's report, and warns once of each kind of trouble."""

    def __init__(self, policy: Policy, settings: OnPolicySettings) -> None:
        self._settings = settings
        self._has_masks = bool(policy.task_spec.masks)
        self._action_scale = max(
            1.0, math.exp(settings.log_std_init), _largest_bound(policy.actions.space)
        )
        self._first_report: Report | None = None
        self._checks: list[Callable[[Report], str | None]] = [self._runaway_std]
        if isinstance(settings, A2CSettings):
            self._checks.append(self._early_collapse)
        else:
            self._checks.append(self._policy_jump)
        if policy.critic is not None:  # A linear baseline is solved exactly, at any scale.
            self._checks.append(self._huge_value_error)

    def after_update(self, report: Report) -> None:
        if "entropy" not in report:  # The rollout had no samples, so there was no update.
            return
        for check in tuple(self._checks):
            if (problem := check(report)) is not None:
                log.warning("%s", problem)
                self._checks.remove(check)

    def _huge_value_error(self, report: Report) -> str | None:
        s, error = self._settings, math.sqrt(report.get("value_loss") or 0)
        if not error > _LARGEST_VALUE_ERROR or (report.get("explained_variance") or 0) > 0.9:
            return None
        problem = f"the critic's predictions are off by about {error:.2g}"
        if s.normalize_value or s.normalize_reward:
            rate = "learning_rate" if s.critic_learning_rate is None else "critic_learning_rate"
            return f"{problem}, although its targets are normalised: lower {rate}"
        problem += ", since the returns are too large for it to learn"
        if not s.separate_critic:
            problem += ", and its gradient can drown the policy's"
        return f"{problem}: turn on normalize_value or normalize_reward, or lower reward_scale"

    def _policy_jump(self, report: Report) -> str | None:
        s, name = self._settings, "kl" if "kl" in report else "approx_kl"
        kl = report.get(name) or 0
        if not kl > _LARGEST_KL:
            return None
        if isinstance(s, NPGSettings):
            remedy = (
                f"raise cg_damping from {s.cg_damping:g}, lower target_kl, or use TRPO, whose line"
                " search refuses such steps"
            )
        elif isinstance(s, TRPOSettings):
            remedy = "lower target_kl"
        else:
            remedy = "lower learning_rate or n_epochs"
        return (
            f"one update changed the policy by a KL divergence of {kl:.3g} ({name}), where about"
            f" 0.01 is usual, so training is likely to collapse: {remedy}"
        )

    def _early_collapse(self, report: Report) -> str | None:
        if report["updates"] > _EARLY_UPDATES:
            return None
        if self._first_report is None:
            self._first_report = report
        first = self._first_report
        if "std" in report:
            name = "std"
            smaller, larger = sorted((first["std"], report["std"]))
            has_collapsed = larger > _LARGEST_EARLY_STD_FACTOR * smaller
        else:
            # A few samples whose masks allow only one action have no entropy either.
            name = "entropy"
            is_low = 0 <= report["entropy"] < _LEAST_EARLY_ENTROPY_SHARE * first["entropy"]
            has_collapsed = is_low and not self._has_masks
        if not has_collapsed:
            return None
        return (
            f"the policy's {name} went from {first[name]:.2g} to {report[name]:.2g} within"
            f" {report['updates']} gradient steps, too soon to have learnt anything: lower"
            " learning_rate"
        )

    def _runaway_std(self, report: Report) -> str | None:
        s, std = self._settings, report.get("std") or 0
        if not std > _LARGEST_STD_OVER_SCALE * self._action_scale:
            return None
        step_size = "target_kl" if isinstance(s, TRPOSettings) else "learning_rate"
        remedy = step_size if s.ent_coef == 0 else f"ent_coef or {step_size}"
        return (
            f"the policy's standard deviation (std) has grown to {std:.2g}, so its actions are"
            f" mostly noise: lower {remedy}"
        )
