"""The settings of DDPG, TD3, SAC and ACER. Stable-Baselines3's names mean what they mean there."""

from dataclasses import dataclass
from typing import Any

from fastrl._config.base import AgentSettings, NetworkSpec
from fastrl._config.fields import (
    BOOLEAN,
    COUNT,
    FINITE,
    FRACTION_COEF,
    NATURAL,
    NOT_NEGATIVE_COEF,
    POSITIVE,
    FieldType,
    choice,
    either,
    fixed,
    integer,
    number,
    optional,
    revised,
    setting,
)
from fastrl._config.ppo import A2CSettings
from fastrl._config.schedules import Coefficient
from fastrl._utils.errors import FastRLError

AUTO = "auto"


def _to_automatic(value: Any) -> str:
    word, separator, start = str(value).strip().lower().partition("_")
    if word != AUTO:
        raise ValueError
    return f"{AUTO}_{POSITIVE.convert(start)!r}" if separator else AUTO


def _to_noise_type(value: Any) -> Any:
    names = optional(choice("normal", "ornstein-uhlenbeck"))
    return names.convert(value.replace("_", "-") if isinstance(value, str) else value)


def _to_gradient_steps(value: Any) -> Any:
    if (steps := integer(-1).convert(value)) == 0:
        raise ValueError
    return steps


_TEMPERATURE = either(
    NOT_NEGATIVE_COEF, FieldType("auto[_START]", "auto or auto_START", _to_automatic)
)
_NOISE_TYPE = FieldType(
    "{normal,ornstein-uhlenbeck}|none", "normal, ornstein-uhlenbeck or none", _to_noise_type
)
_GRADIENT_STEPS = FieldType("INT", "a whole number of at least 1, or -1", _to_gradient_steps)


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(AgentSettings):
    buffer_size: int = setting(1_000_000, COUNT, "Transitions in each rank's replay buffer.")
    learning_starts: int = setting(100, NATURAL, "Timesteps before the first replayed minibatch.")
    save_replay: bool = setting(True, BOOLEAN, "Keep the replay buffer in the last checkpoint.")
    report_steps: int = setting(1000, COUNT, "Timesteps from one report of metrics to the next.")

    normalize_value: bool = fixed(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_size < self.n_envs:
            raise FastRLError(
                f"buffer_size ({self.buffer_size}) is less than n_envs ({self.n_envs})"
            )


@dataclass(frozen=True, kw_only=True)
class OffPolicyActorCriticSettings(OffPolicySettings):
    """Of an actor that climbs its critics' action values."""

    adam_epsilon = 1e-8

    n_envs: int = revised(AgentSettings, "n_envs", 1)
    batch_size: int = setting(256, COUNT, "Replayed transitions per gradient step on each rank.")
    max_grad_norm: Coefficient | None = revised(AgentSettings, "max_grad_norm", None)
    activation: str = revised(AgentSettings, "activation", "relu")
    ortho_init: bool = revised(AgentSettings, "ortho_init", False)
    critic_learning_rate: Coefficient | None = setting(
        None, optional(NOT_NEGATIVE_COEF), "The critics' step size, if not learning_rate."
    )
    n_critics: int = setting(2, integer(1, 64), "Targets take the least of this many critics.")
    n_steps: int = setting(1, COUNT, "Rewards in a target before it bootstraps.")
    tau: Coefficient = setting(0.005, FRACTION_COEF, "How far a target network moves at a time.")
    train_freq: int = setting(1, COUNT, "Steps of each environment between rounds of learning.")
    gradient_steps: int = setting(1, _GRADIENT_STEPS, "In each round; -1 is one a transition.")
    noise_type: str | None = setting(None, _NOISE_TYPE, "What is added to actions while training.")
    noise_std: Coefficient = setting(
        0.1, NOT_NEGATIVE_COEF, "Its scale, where actions span -1 to 1."
    )
    noise_theta: float = setting(0.15, number(0), "How fast Ornstein-Uhlenbeck noise returns to 0.")
    noise_dt: float = setting(0.01, POSITIVE, "That noise's time step.")

    shared_trunk: bool = fixed(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise_theta * self.noise_dt > 1:
            raise FastRLError(
                "noise_theta times noise_dt must be at most 1, or the noise overshoots 0"
            )

    def unused(self, *, continuous: bool) -> dict[str, str]:
        idle = ("noise_theta", "noise_dt") * (self.noise_type != "ornstein-uhlenbeck")
        idle += ("noise_std",) * (self.noise_type is None)
        return super().unused(continuous=continuous) | dict.fromkeys(
            idle, f"noise_type is {self.noise_type or 'none'}"
        )

    @property
    def rollout_steps(self) -> int:
        return self.train_freq

    @property
    def minibatch_rows(self) -> int:
        return self.batch_size

    @property
    def passes(self) -> float:
        share = self.gradient_steps / (self.train_freq * self.n_envs)
        return self.batch_size * (1 if share < 0 else share)


@dataclass(frozen=True, kw_only=True)
class TD3Settings(OffPolicyActorCriticSettings):
    learning_rate: Coefficient = revised(AgentSettings, "learning_rate", 1e-3)
    net_arch: tuple[int, ...] = revised(AgentSettings, "net_arch", (400, 300))
    noise_type: str | None = revised(OffPolicyActorCriticSettings, "noise_type", "normal")
    policy_delay: int = setting(
        2, COUNT, "Steps of the critics for each of the actor and the targets."
    )
    target_policy_noise: Coefficient = setting(
        0.2, NOT_NEGATIVE_COEF, "The spread of the noise on the actions in a target."
    )
    target_noise_clip: float = setting(0.5, number(0), "The limit of that noise.")

    log_std_init: float = fixed(0.0)


@dataclass(frozen=True, kw_only=True)
class DDPGSettings(TD3Settings):
    """TD3 without its three additions."""

    n_critics: int = fixed(1)
    policy_delay: int = fixed(1)
    target_policy_noise: Coefficient = fixed(0.0)
    target_noise_clip: float = fixed(0.0)


@dataclass(frozen=True, kw_only=True)
class SACSettings(OffPolicyActorCriticSettings):
    net_arch: tuple[int, ...] = revised(AgentSettings, "net_arch", (256, 256))
    log_std_init: float = setting(0.0, number(-20, 2), "The same, before the tanh.")
    ent_coef: Coefficient | str = setting(
        AUTO, _TEMPERATURE, "The temperature; auto learns it, from 1 or from START."
    )
    target_entropy: float | str = setting(
        AUTO,
        either(FINITE, choice(AUTO)),
        "What it is learnt for; auto is minus the actions' size.",
    )
    target_update_interval: int = setting(1, COUNT, "Gradient steps for each move of the targets.")

    def unused(self, *, continuous: bool) -> dict[str, str]:
        own = {} if isinstance(self.ent_coef, str) else {"target_entropy": "ent_coef is not auto"}
        return super().unused(continuous=continuous) | own

    @property
    def network_spec(self) -> NetworkSpec:
        return NetworkSpec(std_mode="state_dependent")


@dataclass(frozen=True, kw_only=True)
class ACERSettings(OffPolicySettings):
    n_steps: int = setting(20, COUNT, "The length of a rollout, and of a replayed sequence.")
    batch_size: int | None = setting(
        None, optional(COUNT), "Sequences in a replayed minibatch; none takes n_envs."
    )
    buffer_size: int = revised(OffPolicySettings, "buffer_size", 50_000)
    learning_starts: int = revised(OffPolicySettings, "learning_starts", 1000)
    replay_ratio: float = setting(4.0, number(0, 1e6), "The mean number of those for a rollout.")
    learning_rate: Coefficient = revised(AgentSettings, "learning_rate", 7e-4)
    max_grad_norm: Coefficient | None = revised(AgentSettings, "max_grad_norm", 10.0)
    use_rms_prop: bool = revised(A2CSettings, "use_rms_prop", True)
    rms_prop_eps: float = revised(A2CSettings, "rms_prop_eps", 1e-5)
    ent_coef: Coefficient = revised(A2CSettings, "ent_coef", 0.01)
    vf_coef: Coefficient = revised(A2CSettings, "vf_coef", 0.5)
    importance_clip: float = setting(10.0, POSITIVE, "Where importance weights are truncated.")
    trust_region: float | None = setting(
        1.0, optional(number(0)), "How fast the KL from the average policy may grow along a step."
    )
    average_decay: float = setting(0.99, number(0, 1), "Of that average, at each gradient step.")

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
