"""The settings of PPO, and of A2C and PPG, which are built on PPO."""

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

_KL_PENALTY_SETTINGS = (
    "kl_penalty_target",
    "kl_penalty_init",
    "kl_penalty_min",
    "kl_penalty_max",
    "kl_penalty_hinge",
)


@dataclass(frozen=True, kw_only=True)
class PPOSettings(OnPolicySettings):
    n_epochs: int = setting(10, COUNT, "The number of passes over each rollout.")
    recompute_advantage: bool = setting(
        False,
        BOOLEAN,
        "Compute the values, advantages and returns again before each pass after the first, from"
        " the critic as it is then. The critic must not be separate.",
    )
    variant: str = setting(
        "clip",
        choice("clip", "kl_penalty", "ewma"),
        "The way that PPO keeps an update small: `clip` clips the probability ratio, `kl_penalty`"
        " adds an adaptive KL penalty, and `ewma` clips the ratio to a moving average of the"
        " policy (PPO-EWMA).",
    )
    clip_range: Coefficient = setting(
        0.2, POSITIVE_COEF, "The probability ratio is clipped to within this distance of 1."
    )
    ewma_decay: float = setting(
        0.889,
        number(0, 1),
        "With `variant=ewma`, the decay at each gradient step of the moving average of the"
        " policy's weights.",
    )
    kl_penalty_target: Coefficient = setting(
        0.01,
        POSITIVE_COEF,
        "With `variant=kl_penalty`, the KL divergence per update that the penalty's weight is"
        " adapted to reach.",
    )
    kl_penalty_init: float = setting(
        1.0, POSITIVE, "With `variant=kl_penalty`, the initial weight of the KL penalty."
    )
    kl_penalty_min: float = setting(
        0.03,
        POSITIVE,
        "With `variant=kl_penalty`, the lower bound on the weight of the KL penalty.",
    )
    kl_penalty_max: float = setting(
        35.0,
        POSITIVE,
        "With `variant=kl_penalty`, the upper bound on the weight of the KL penalty.",
    )
    kl_penalty_hinge: float = setting(
        50.0,
        number(0),
        "With `variant=kl_penalty`, the weight of a second penalty, on the square of the amount"
        " by which the KL divergence exceeds twice `kl_penalty_target`.",
    )
    target_kl: Coefficient | None = setting(
        None,
        optional(POSITIVE_COEF),
        "Stop an update early when a minibatch's KL estimate exceeds 1.5 times this value. `none`"
        " never stops early.",
    )
    desired_kl: Coefficient | None = setting(
        None,
        optional(POSITIVE_COEF),
        "Adapt the learning rate to keep the KL estimate near this value. `none` turns the"
        " adaptation off.",
    )
    adapt_every: str = setting(
        "minibatch",
        choice("minibatch", "epoch"),
        "If `desired_kl` is set, adapt the learning rate before each `minibatch` or after each"
        " `epoch`.",
    )
    loss: Code | None = setting(
        None,
        optional(CODE),
        "A function `(outputs, batch, builtin_loss)` that returns the loss to minimise. A"
        " function can only be passed in Python.",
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
        if self.recompute_advantage and (reason := self._separate_critic_cause()):
            raise FastRLError(
                f"{reason} a separate critic, which does not learn between the actor's epochs:"
                " turn recompute_advantage off"
            )
        if not self.kl_penalty_min <= self.kl_penalty_init <= self.kl_penalty_max:
            raise FastRLError(
                f"kl_penalty_init ({self.kl_penalty_init:g}) must lie from kl_penalty_min"
                f" ({self.kl_penalty_min:g}) to kl_penalty_max ({self.kl_penalty_max:g})"
            )

    def unused(self, *, continuous: bool) -> dict[str, str]:
        names = ["clip_range"] if self.variant == "kl_penalty" else list(_KL_PENALTY_SETTINGS)
        if self.variant != "ewma":
            names.append("ewma_decay")
        reasons = dict.fromkeys(names, f"the variant is {self.variant}")
        if self.desired_kl is None:
            reasons["adapt_every"] = "desired_kl is not set"
        return super().unused(continuous=continuous) | reasons

    @property
    def passes(self) -> int:
        return self.n_epochs


@dataclass(frozen=True, kw_only=True)
class A2CSettings(PPOSettings):
    """A2C is PPO with a single unclipped gradient step on the whole rollout."""

    n_steps: int | None = revised(PPOSettings, "n_steps", 5)
    learning_rate: Coefficient = revised(PPOSettings, "learning_rate", 7e-4)
    gae_lambda: Coefficient = revised(PPOSettings, "gae_lambda", 1.0)
    normalize_advantage: bool = revised(PPOSettings, "normalize_advantage", False)
    use_rms_prop: bool = setting(
        True, BOOLEAN, "Use RMSprop as the optimiser. If this is off, the optimiser is Adam."
    )
    rms_prop_eps: float = setting(
        1e-5, number(1e-30, 1e6), "The epsilon that RMSprop adds to its denominator."
    )

    batch_size: int | None = fixed(None)
    n_epochs: int = fixed(1)
    recompute_advantage: bool = fixed(False)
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
        reasons = super().unused(continuous=continuous)
        if not self.use_rms_prop:
            reasons["rms_prop_eps"] = "use_rms_prop is off"
        return reasons

    @property
    def rms_prop_epsilon(self) -> float | None:
        return self.rms_prop_eps if self.use_rms_prop else None


@dataclass(frozen=True, kw_only=True)
class PPGSettings(PPOSettings):
    critic_is_always_separate = True

    shared_trunk: bool = revised(
        PPOSettings,
        "shared_trunk",
        False,
        "This setting must stay off, because PPG's critic is always a separate network.",
    )
    n_epochs: int = revised(PPOSettings, "n_epochs", 1)
    recompute_advantage: bool = fixed(False)
    learning_rate: Coefficient = revised(PPOSettings, "learning_rate", 5e-4)
    # The auxiliary value loss is added to a KL term, so the scale of its targets matters.
    normalize_value: bool = revised(PPOSettings, "normalize_value", True)
    n_policy_updates: int = setting(
        32,
        COUNT,
        "The number of rollouts, each with its policy update, between two auxiliary phases.",
    )
    n_aux_epochs: int = setting(
        6, COUNT, "The number of passes that an auxiliary phase makes over the stored rollouts."
    )
    clone_coef: Coefficient = setting(
        1.0,
        NOT_NEGATIVE_COEF,
        "The weight of the KL term that keeps the policy from changing during an auxiliary phase.",
    )
    aux_batch_size: int | None = setting(
        None,
        optional(COUNT),
        "The number of samples in a minibatch of the auxiliary phase. By default, the phase uses"
        " `batch_size`.",
    )
    aux_learning_rate: Coefficient | None = setting(
        None,
        optional(NOT_NEGATIVE_COEF),
        "The actor's learning rate in the auxiliary phase. By default, the phase uses"
        " `learning_rate`.",
    )

    @property
    def network_spec(self) -> NetworkSpec:
        return super().network_spec._replace(auxiliary_head=True)
