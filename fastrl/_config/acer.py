"""The settings of ACER."""

from dataclasses import dataclass

from fastrl._config.base import AgentSettings
from fastrl._config.fields import (
    COUNT,
    POSITIVE,
    fixed,
    number,
    optional,
    revised,
    setting,
)
from fastrl._config.off_policy import OffPolicySettings
from fastrl._config.ppo import A2CSettings
from fastrl._config.schedules import Coefficient


@dataclass(frozen=True, kw_only=True)
class ACERSettings(OffPolicySettings):
    n_steps: int = setting(
        20,
        COUNT,
        "The number of steps that each environment instance takes in a rollout, which is also the"
        " length of a replayed sequence.",
    )
    batch_size: int | None = setting(
        None,
        optional(COUNT),
        "The number of sequences in a replayed minibatch. `none` means `n_envs` sequences.",
    )
    buffer_size: int = revised(OffPolicySettings, "buffer_size", 50_000)
    learning_starts: int = revised(OffPolicySettings, "learning_starts", 1000)
    replay_ratio: float = setting(
        4.0,
        number(0, 1e6),
        "The mean number of replayed minibatches to train on after each rollout.",
    )
    learning_rate: Coefficient = revised(AgentSettings, "learning_rate", 7e-4)
    max_grad_norm: Coefficient | None = revised(AgentSettings, "max_grad_norm", 10.0)
    use_rms_prop: bool = revised(A2CSettings, "use_rms_prop", True)
    rms_prop_eps: float = revised(A2CSettings, "rms_prop_eps", 1e-5)
    ent_coef: Coefficient = revised(A2CSettings, "ent_coef", 0.01)
    vf_coef: Coefficient = revised(A2CSettings, "vf_coef", 0.5)
    importance_clip: float = setting(
        10.0, POSITIVE, "The value at which the policy gradient's importance ratios are truncated."
    )
    trust_region: float | None = setting(
        1.0,
        optional(number(0)),
        "The limit on how fast the KL divergence from the average policy may grow along each"
        " sample's gradient (delta in the ACER paper). `none` turns the trust region off.",
    )
    average_decay: float = setting(
        0.99,
        number(0, 1),
        "The decay, at each gradient step, of the moving average of weights that defines the"
        " trust region's average policy.",
    )

    log_std_init: float = fixed(0.0)
    central_critic: bool = fixed(False)
    state_key: str = fixed("state")
    normalize_state: bool | None = fixed(None)

    def unused(self, *, continuous: bool) -> dict[str, str]:
        reasons = {} if self.use_rms_prop else {"rms_prop_eps": "use_rms_prop is off"}
        if self.trust_region is None:
            reasons["average_decay"] = "trust_region is none"
        return super().unused(continuous=continuous) | reasons

    @property
    def rms_prop_epsilon(self) -> float | None:
        return self.rms_prop_eps if self.use_rms_prop else None

    @property
    def rollout_steps(self) -> int:
        return self.n_steps

    @property
    def minibatch_rows(self) -> int:
        return self.n_steps * (self.batch_size or self.n_envs)

    @property
    def passes(self) -> float:
        return 1 + self.replay_ratio * (self.batch_size or self.n_envs) / self.n_envs
