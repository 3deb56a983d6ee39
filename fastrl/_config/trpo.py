"""The settings of TRPO and of the natural policy gradient, with sb3-contrib's names."""

from dataclasses import dataclass

from fastrl._config.fields import COUNT, POSITIVE_COEF, fixed, number, revised, setting
from fastrl._config.on_policy import OnPolicySettings
from fastrl._config.schedules import Coefficient


@dataclass(frozen=True, kw_only=True)
class TRPOSettings(OnPolicySettings):
    critic_is_always_separate = True

    target_kl: Coefficient = setting(0.01, POSITIVE_COEF, "The KL of a step.")
    cg_max_steps: int = setting(15, COUNT, "Iterations of the conjugate gradient method.")
    cg_damping: float = setting(0.1, number(0), "Added to the Fisher matrix's diagonal.")
    sub_sampling_factor: int = setting(1, COUNT, "Fisher products take one in this many rows.")
    line_search_shrinking_factor: float = setting(
        0.8, number(1e-6, 0.999), "Multiplies a step that is refused."
    )
    line_search_max_iter: int = setting(10, COUNT, "How many lengths of a step are tried.")

    learning_rate: Coefficient = revised(OnPolicySettings, "learning_rate", 1e-3, "The critic's.")
    batch_size: int | None = revised(OnPolicySettings, "batch_size", 128, "The critic's.")
    n_critic_updates: int | None = setting(10, COUNT, "The critic's passes over each rollout.")

    max_grad_norm: Coefficient | None = fixed(None)
    weight_decay: Coefficient = fixed(0.0)
    vf_coef: Coefficient = fixed(1.0)
    clip_range_vf: Coefficient | None = fixed(None)
    critic_learning_rate: Coefficient | None = fixed(None)
    critic_batch_size: int | None = fixed(None)
    actor_value_head: bool = fixed(False)

    def unused(self, *, continuous: bool) -> dict[str, str]:
        idle = ("learning_rate", "batch_size") * (self.baseline == "linear")
        return super().unused(continuous=continuous) | dict.fromkeys(idle, "the baseline is linear")

    @property
    def passes(self) -> int:
        return self.n_critic_updates or 1


@dataclass(frozen=True, kw_only=True)
class NPGSettings(TRPOSettings):
    """No line search."""

    line_search_shrinking_factor: float = fixed(1.0)
    line_search_max_iter: int = fixed(0)
