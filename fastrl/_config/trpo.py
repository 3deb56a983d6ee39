"""The settings of TRPO and of the natural policy gradient, with sb3-contrib's names."""

from dataclasses import dataclass

from fastrl._config.fields import COUNT, POSITIVE_COEF, fixed, number, revised, setting
from fastrl._config.on_policy import OnPolicySettings
from fastrl._config.schedules import Coefficient


@dataclass(frozen=True, kw_only=True)
class TRPOSettings(OnPolicySettings):
    critic_is_always_separate = True

    target_kl: Coefficient = setting(
        0.01,
        POSITIVE_COEF,
        "The size of the trust region: the KL divergence that each policy step is scaled to.",
    )
    cg_max_steps: int = setting(
        15, COUNT, "The largest number of conjugate gradient iterations for each policy step."
    )
    cg_damping: float = setting(
        0.1, number(0), "The damping that is added to the diagonal of the Fisher matrix."
    )
    sub_sampling_factor: int = setting(
        1, COUNT, "Fisher-vector products use a random `1 / sub_sampling_factor` of the samples."
    )
    line_search_shrinking_factor: float = setting(
        0.8,
        number(1e-6, 0.999),
        "The factor by which the line search shortens a step that it has rejected.",
    )
    line_search_max_iter: int = setting(
        10, COUNT, "The largest number of step lengths that the line search tries."
    )

    learning_rate: Coefficient = revised(
        OnPolicySettings,
        "learning_rate",
        1e-3,
        "The critic's learning rate. The size of the actor's step is set by `target_kl`.",
    )
    batch_size: int | None = revised(
        OnPolicySettings,
        "batch_size",
        128,
        "The number of samples in a minibatch of the critic on each MPI rank. `none` uses the"
        " whole rollout, as the actor always does.",
    )
    n_critic_updates: int | None = setting(
        10, COUNT, "The number of passes that the critic makes over each rollout."
    )
    critic_max_grad_norm: Coefficient | None = revised(
        OnPolicySettings,
        "critic_max_grad_norm",
        None,
        "The norm to which the critic's gradients are clipped. `none` turns clipping off.",
    )
    shared_trunk: bool = revised(
        OnPolicySettings,
        "shared_trunk",
        False,
        "This setting must stay off, because in TRPO and NPG the critic is always a separate"
        " network.",
    )

    max_grad_norm: Coefficient | None = fixed(None)
    weight_decay: Coefficient = fixed(0.0)
    vf_coef: Coefficient = fixed(1.0)
    clip_range_vf: Coefficient | None = fixed(None)
    critic_learning_rate: Coefficient | None = fixed(None)
    critic_batch_size: int | None = fixed(None)
    actor_value_head: bool = fixed(False)

    def unused(self, *, continuous: bool) -> dict[str, str]:
        reasons = super().unused(continuous=continuous)
        if self.baseline == "linear":
            reasons |= dict.fromkeys(("learning_rate", "batch_size"), "the baseline is linear")
        return reasons

    @property
    def passes(self) -> int:
        return self.n_critic_updates or 1


@dataclass(frozen=True, kw_only=True)
class NPGSettings(TRPOSettings):
    """The natural policy gradient is TRPO without the line search."""

    line_search_shrinking_factor: float = fixed(1.0)
    line_search_max_iter: int = fixed(0)
