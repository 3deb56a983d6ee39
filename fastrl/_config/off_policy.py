"""The settings that the off-policy algorithms share, and those of DDPG, TD3, SAC and TQC.

They have Stable-Baselines3's names.
"""

import re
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
from fastrl._config.replay import TransitionReplaySettings
from fastrl._config.schedules import Coefficient
from fastrl._config.sde import SdeSettings
from fastrl._utils.errors import FastRLError

AUTO = "auto"
# Where only an estimate of the work is needed, an episode is taken to have this many steps.
_TYPICAL_EPISODE_STEPS = 200


def _to_auto_temperature(value: Any) -> str:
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


def _to_train_freq(value: Any) -> int | tuple[int, str]:
    """A number of steps becomes a plain number, and a number of episodes `(N, "episode")`."""
    if isinstance(value, str):
        value = re.findall(r"""[^\s,'"()\[\]]+""", value)
    if not isinstance(value, list | tuple):
        value = [value]
    count, unit = (value[0], "step") if len(value) == 1 else value
    # In Stable-Baselines3's `TrainFreq`, the unit is a member of an enum.
    unit = choice("step", "steps", "episode", "episodes").convert(getattr(unit, "value", unit))
    whole: int = COUNT.convert(count)
    return whole if unit.startswith("step") else (whole, "episode")


_TRAIN_FREQ = FieldType(
    "INT [step|episode]",
    "a whole number of at least 1, alone or followed by the unit step or episode",
    _to_train_freq,
    takes_many_words=True,
)
_TEMPERATURE = either(
    NOT_NEGATIVE_COEF, FieldType("auto[_START]", "auto or auto_START", _to_auto_temperature)
)
_NOISE_TYPE = FieldType(
    "{normal,ornstein-uhlenbeck}|none", "normal, ornstein-uhlenbeck or none", _to_noise_type
)
_GRADIENT_STEPS = FieldType("INT", "a whole number of at least 1, or -1", _to_gradient_steps)
QUANTILE_COUNT = integer(1, 4096)


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(AgentSettings):
    buffer_size: int = setting(
        1_000_000, COUNT, "The number of transitions that the replay buffer holds on each MPI rank."
    )
    learning_starts: int = setting(
        100,
        NATURAL,
        "The number of timesteps to collect before training on the replay buffer starts.",
    )
    save_replay: bool = setting(
        True,
        BOOLEAN,
        "Include the replay buffer in a run's `last` checkpoint and in the file that `agent.save`"
        " writes.",
    )
    report_steps: int = setting(
        1000,
        COUNT,
        "The number of timesteps in a logging interval. Metrics, callbacks, evaluations and"
        " checkpoints happen at the end of an interval.",
    )

    normalize_value: bool = fixed(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_size < self.n_envs:
            raise FastRLError(
                f"buffer_size ({self.buffer_size}) is less than n_envs ({self.n_envs})"
            )


@dataclass(frozen=True, kw_only=True)
class QLearningSettings(OffPolicySettings, TransitionReplaySettings):
    """What the algorithms share that fit Q-values to the TD targets of replayed transitions."""

    adam_epsilon = 1e-8

    n_envs: int = revised(AgentSettings, "n_envs", 1)
    batch_size: int = setting(
        256, COUNT, "The number of replayed transitions in a minibatch on each MPI rank."
    )
    bfloat16: bool = setting(
        False,
        BOOLEAN,
        "While computing gradients, round the factors of large matrix products to bfloat16. This"
        " needs the native network, and a processor with AVX512-BF16.",
    )
    max_grad_norm: Coefficient | None = revised(AgentSettings, "max_grad_norm", None)
    activation: str = revised(AgentSettings, "activation", "relu")
    ortho_init: bool = revised(AgentSettings, "ortho_init", False)
    tau: Coefficient = setting(
        0.005,
        FRACTION_COEF,
        "The Polyak coefficient: the fraction of the way that each update moves a target network"
        " towards the trained network.",
    )
    train_freq: int | tuple[int, str] = setting(
        1,
        _TRAIN_FREQ,
        "The number of steps that each environment instance takes before the agent trains. With"
        " the unit `episode`, it is a number of episodes, and there must be only one instance.",
    )
    gradient_steps: int = setting(
        1,
        _GRADIENT_STEPS,
        "The number of gradient steps that follow every `train_freq` environment steps or"
        " episodes. `-1` takes one gradient step for each transition collected.",
    )

    shared_trunk: bool = fixed(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train_episodes and self.n_envs > 1:
            raise FastRLError(
                f"a train_freq in episodes needs one environment instance, but n_envs is"
                f" {self.n_envs}: give train_freq in steps, or use one instance"
            )

    @property
    def quantiles(self) -> int:
        """The number of outputs with which a critic estimates one action's return."""
        return 1

    @property
    def train_episodes(self) -> int | None:
        """The number in `train_freq` if its unit is the episode, and otherwise `None`."""
        return self.train_freq[0] if isinstance(self.train_freq, tuple) else None

    @property
    def rollout_steps(self) -> int:
        # An episode can end at any step, so episodes are collected one step at a time.
        return 1 if isinstance(self.train_freq, tuple) else self.train_freq

    @property
    def minibatch_rows(self) -> int:
        return self.batch_size

    @property
    def passes(self) -> float:
        if self.gradient_steps == -1:
            return self.batch_size
        transitions = self.rollout_steps * self.n_envs
        if self.train_episodes:
            transitions = self.train_episodes * _TYPICAL_EPISODE_STEPS
        return self.batch_size * (self.gradient_steps / transitions)


@dataclass(frozen=True, kw_only=True)
class OffPolicyActorCriticSettings(QLearningSettings):
    """What DDPG, TD3, SAC and TQC share: each trains an actor to maximise its critics' Q-values."""

    critic_learning_rate: Coefficient | None = setting(
        None,
        optional(NOT_NEGATIVE_COEF),
        "The critics' learning rate. By default, the critics use `learning_rate`.",
    )
    n_critics: int = setting(
        2, integer(1, 64), "The number of critics. The TD target uses the minimum of their values."
    )
    noise_type: str | None = setting(
        None,
        _NOISE_TYPE,
        "The type of exploration noise that is added to actions during training. `none` adds no"
        " noise.",
    )
    noise_std: Coefficient = setting(
        0.1,
        NOT_NEGATIVE_COEF,
        "The standard deviation (sigma) of the exploration noise, in units where actions range"
        " from -1 to 1.",
    )
    noise_theta: float = setting(
        0.15, number(0), "The rate at which Ornstein-Uhlenbeck exploration noise reverts to 0."
    )
    noise_dt: float = setting(
        0.01, POSITIVE, "The time step of Ornstein-Uhlenbeck exploration noise."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise_theta * self.noise_dt > 1:
            raise FastRLError(
                "noise_theta times noise_dt must be at most 1, or the noise overshoots 0"
            )

    @property
    def warms_up_randomly(self) -> bool:
        """Whether the actions before `learning_starts` are uniformly random."""
        return True

    def unused(self, *, continuous: bool) -> dict[str, str]:
        reasons = super().unused(continuous=continuous)
        reason = f"noise_type is {self.noise_type or 'none'}"
        if self.noise_type != "ornstein-uhlenbeck":
            reasons |= dict.fromkeys(("noise_theta", "noise_dt"), reason)
        if self.noise_type is None:
            reasons["noise_std"] = reason
        return reasons


@dataclass(frozen=True, kw_only=True)
class TD3Settings(OffPolicyActorCriticSettings):
    learning_rate: Coefficient = revised(AgentSettings, "learning_rate", 1e-3)
    net_arch: tuple[int, ...] = revised(AgentSettings, "net_arch", (400, 300))
    noise_type: str | None = revised(OffPolicyActorCriticSettings, "noise_type", "normal")
    policy_delay: int = setting(
        2,
        COUNT,
        "The number of critic updates for each update of the actor and the target networks.",
    )
    target_policy_noise: Coefficient = setting(
        0.2,
        NOT_NEGATIVE_COEF,
        "The standard deviation of the smoothing noise that is added to the action in the TD"
        " target.",
    )
    target_noise_clip: float = setting(
        0.5,
        number(0),
        "The smoothing noise on the action in the TD target is clipped to plus or minus this"
        " value.",
    )

    log_std_init: float = fixed(0.0)


@dataclass(frozen=True, kw_only=True)
class DDPGSettings(TD3Settings):
    """DDPG is TD3 with one critic, no policy delay and no target policy noise."""

    n_critics: int = fixed(1)
    policy_delay: int = fixed(1)
    target_policy_noise: Coefficient = fixed(0.0)
    target_noise_clip: float = fixed(0.0)


@dataclass(frozen=True, kw_only=True)
class SACSettings(SdeSettings, OffPolicyActorCriticSettings):
    net_arch: tuple[int, ...] = revised(AgentSettings, "net_arch", (256, 256))
    log_std_init: float = setting(
        0.0,
        number(-20, 2),
        "The initial log standard deviation of the policy's Gaussian, before the tanh squashes it."
        " Stable-Baselines3 ignores it without gSDE, and starts near 0. With `use_sde`, it is"
        " that of each weight of the noise, and its default is -3.",
    )
    ent_coef: Coefficient | str = setting(
        AUTO,
        _TEMPERATURE,
        "SAC's temperature, which weights the entropy bonus. `auto` learns the temperature from"
        " an initial value of 1, and `auto_START` learns it from `START`.",
    )
    ent_coef_learning_rate: Coefficient | None = setting(
        None,
        optional(NOT_NEGATIVE_COEF),
        "The learning rate of the temperature, if it is learnt. By default, it is `learning_rate`.",
    )
    target_entropy: float | str = setting(
        AUTO,
        either(FINITE, choice(AUTO)),
        "The entropy that SAC's temperature is tuned towards. `auto` is minus the number of"
        " action dimensions.",
    )
    target_update_interval: int = setting(
        1,
        COUNT,
        "The number of gradient steps for each update of the target networks. The count runs on"
        " through all of training, whereas Stable-Baselines3 restarts it after each `train_freq`.",
    )
    use_sde_at_warmup: bool = setting(
        False,
        BOOLEAN,
        "Explore with gSDE also before `learning_starts`, rather than with uniformly random"
        " actions.",
    )

    @property
    def warms_up_randomly(self) -> bool:
        return not (self.use_sde and self.use_sde_at_warmup)

    def unused(self, *, continuous: bool) -> dict[str, str]:
        reasons = super().unused(continuous=continuous) | self.unused_by_sde()
        if not isinstance(self.ent_coef, str):
            names = ("target_entropy", "ent_coef_learning_rate")
            reasons |= dict.fromkeys(names, "ent_coef is not auto")
        return reasons

    @property
    def network_spec(self) -> NetworkSpec:
        sde = self.sde_spec(follows_episodes=self.train_episodes is not None)
        return NetworkSpec(std_mode="state_dependent", sde=sde)


@dataclass(frozen=True, kw_only=True)
class TQCSettings(SACSettings):
    n_critics: int = revised(
        SACSettings, "n_critics", 2, "The number of critics. The TD target pools their quantiles."
    )
    n_quantiles: int = setting(
        25, QUANTILE_COUNT, "The number of quantiles of the return that each critic estimates."
    )
    top_quantiles_to_drop_per_net: int = setting(
        2,
        NATURAL,
        "The TD target leaves out this many of the largest pooled quantiles for each critic, which"
        " counters overestimation.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_quantiles_to_drop_per_net >= self.n_quantiles:
            raise FastRLError(
                f"top_quantiles_to_drop_per_net ({self.top_quantiles_to_drop_per_net}) must be less"
                f" than n_quantiles ({self.n_quantiles}), or the TD target has no quantile left"
            )

    @property
    def quantiles(self) -> int:
        return self.n_quantiles

    @property
    def kept_quantiles(self) -> int:
        """The number of pooled quantiles in the TD target."""
        return self.n_critics * (self.n_quantiles - self.top_quantiles_to_drop_per_net)
