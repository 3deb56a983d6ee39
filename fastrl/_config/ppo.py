"""The settings of PPO, and of the two algorithms that are built from it."""

import math
from dataclasses import dataclass

from fastrl._config.base import NetworkSpec
from fastrl._config.fields import (
    BOOLEAN,
    CODE,
    COUNT,
    NOT_NEGATIVE_COEF,
    POSITIVE,
    POSITIVE_COEF,
    choice,
    fixed,
    number,
    optional,
    revised,
    setting,
)
from fastrl._config.on_policy import OnPolicySettings
from fastrl._config.schedules import Code, Coefficient
from fastrl._utils.errors import FastRLError

_OF_THE_PENALTY = tuple(f"kl_penalty_{part}" for part in ("target", "init", "min", "max", "hinge"))


@dataclass(frozen=True, kw_only=True)
class PPOSettings(OnPolicySettings):
    n_epochs: int = setting(10, COUNT, "Passes over each rollout.")
    variant: str = setting(
        "clip",
        choice("clip", "kl_penalty", "ewma"),
        "What keeps an update small: clipping, a KL penalty, or clipping about a moving average.",
    )
    clip_range: Coefficient = setting(
        0.2, POSITIVE_COEF, "How far the probability ratio may leave 1."
    )
    ewma_decay: float = setting(0.889, number(0, 1), "Of that average, at each gradient step.")
    kl_penalty_target: Coefficient = setting(
        0.01, POSITIVE_COEF, "The KL of one update that the penalty's weight adapts to."
    )
    kl_penalty_init: float = setting(1.0, POSITIVE, "That weight, at the start.")
    kl_penalty_min: float = setting(0.03, POSITIVE, "Its lower bound.")
    kl_penalty_max: float = setting(35.0, POSITIVE, "Its upper bound.")
    kl_penalty_hinge: float = setting(
        50.0, number(0), "The weight of the KL's squared excess over twice its target."
    )
    target_kl: Coefficient | None = setting(
        None, optional(POSITIVE_COEF), "End an update when a minibatch's KL passes 1.5 times this."
    )
    desired_kl: Coefficient | None = setting(
        None, optional(POSITIVE_COEF), "Adapt the learning rate, to keep the KL near this."
    )
    adapt_every: str = setting(
        "minibatch", choice("minibatch", "epoch"), "How often desired_kl adapts the rate."
    )
    loss: Code | None = setting(
        None, optional(CODE), "In Python: your own loss, from (outputs, batch, the built-in loss)."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.desired_kl is not None and not (
            isinstance(self.learning_rate, float) and 1e-6 <= self.learning_rate <= 1e-2
        ):
            raise FastRLError(
                "desired_kl adapts the learning rate, so learning_rate must be where it starts: a"
                f" number from 1e-6 to 1e-2, not {self.learning_rate}"
            )
        if not self.kl_penalty_min <= self.kl_penalty_init <= self.kl_penalty_max:
            raise FastRLError(
                f"kl_penalty_init ({self.kl_penalty_init:g}) must lie from kl_penalty_min"
                f" ({self.kl_penalty_min:g}) to kl_penalty_max ({self.kl_penalty_max:g})"
            )

    def unused(self, *, continuous: bool) -> dict[str, str]:
        idle = ("clip_range",) if self.variant == "kl_penalty" else _OF_THE_PENALTY
        idle += ("ewma_decay",) * (self.variant != "ewma")
        reasons = dict.fromkeys(idle, f"the variant is {self.variant}")
        if self.desired_kl is None:
            reasons["adapt_every"] = "desired_kl is not set"
        return super().unused(continuous=continuous) | reasons

    @property
    def passes(self) -> int:
        return self.n_epochs


@dataclass(frozen=True, kw_only=True)
class A2CSettings(PPOSettings):
    """One unclipped step on the whole rollout."""

    n_steps: int | None = revised(PPOSettings, "n_steps", 5)
    learning_rate: Coefficient = revised(PPOSettings, "learning_rate", 7e-4)
    gae_lambda: Coefficient = revised(PPOSettings, "gae_lambda", 1.0)
    normalize_advantage: bool = revised(PPOSettings, "normalize_advantage", False)
    use_rms_prop: bool = setting(True, BOOLEAN, "Step with RMSprop, or else with Adam.")
    rms_prop_eps: float = setting(1e-5, number(1e-30, 1e6), "Added to RMSprop's denominator.")

    batch_size: int | None = fixed(None)
    n_epochs: int = fixed(1)
    variant: str = fixed("clip")
    clip_range: Coefficient = fixed(math.inf)
    clip_range_vf: Coefficient | None = fixed(None)
    ewma_decay: float = fixed(0.0)
    kl_penalty_target: Coefficient = fixed(1.0)
    kl_penalty_init: float = fixed(1.0)
    kl_penalty_min: float = fixed(1.0)
    kl_penalty_max: float = fixed(1.0)
    kl_penalty_hinge: float = fixed(0.0)
    target_kl: Coefficient | None = fixed(None)
    desired_kl: Coefficient | None = fixed(None)
    adapt_every: str = fixed("minibatch")

    def unused(self, *, continuous: bool) -> dict[str, str]:
        own = {} if self.use_rms_prop else {"rms_prop_eps": "use_rms_prop is off"}
        return super().unused(continuous=continuous) | own

    @property
    def rms_prop_epsilon(self) -> float | None:
        return self.rms_prop_eps if self.use_rms_prop else None


@dataclass(frozen=True, kw_only=True)
class PPGSettings(PPOSettings):
    critic_is_always_separate = True

    n_epochs: int = revised(PPOSettings, "n_epochs", 1)
    learning_rate: Coefficient = revised(PPOSettings, "learning_rate", 5e-4)
    # The auxiliary loss competes with a KL, so the scale of its targets matters.
    normalize_value: bool = revised(PPOSettings, "normalize_value", True)
    n_policy_updates: int = setting(32, COUNT, "Rollouts before each auxiliary phase.")
    n_aux_epochs: int = setting(6, COUNT, "That phase's passes over them.")
    clone_coef: Coefficient = setting(
        1.0, NOT_NEGATIVE_COEF, "The weight of the KL that holds the policy in that phase."
    )
    aux_batch_size: int | None = setting(
        None, optional(COUNT), "Rows per minibatch in that phase; none takes batch_size."
    )
    aux_learning_rate: Coefficient | None = setting(
        None, optional(NOT_NEGATIVE_COEF), "The actor's step size in it; none takes learning_rate."
    )

    @property
    def network_spec(self) -> NetworkSpec:
        return super().network_spec._replace(auxiliary_head=True)
