"""What the on-policy algorithms share. Stable-Baselines3's names mean what they mean there."""

from dataclasses import dataclass
from typing import Any, ClassVar

from fastrl._config.base import AgentSettings, NetworkSpec
from fastrl._config.fields import (
    BOOLEAN,
    COUNT,
    FRACTION_COEF,
    NATURAL,
    NOT_NEGATIVE_COEF,
    POSITIVE_COEF,
    choice,
    integer,
    optional,
    setting,
)
from fastrl._config.schedules import Coefficient
from fastrl._config.sde import SdeSettings
from fastrl._utils.errors import FastRLError

_DEFAULT_ROLLOUT_SAMPLES = 2048
_MIN_DEFAULT_STEPS = 16
# With `batch_episodes`, the collector is called for this many steps at a time.
_EPISODE_CHUNK_STEPS = 64


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(SdeSettings, AgentSettings):
    critic_is_always_separate: ClassVar[bool] = False

    n_steps: int | None = setting(
        None,
        optional(COUNT),
        "The number of steps that each environment instance takes in a rollout. `none` means"
        " `2048 / n_envs`, but at least 16.",
    )
    batch_episodes: int | None = setting(
        None,
        optional(COUNT),
        "Make each MPI rank's rollout consist of this many whole episodes, instead of `n_steps`"
        " steps.",
    )
    warmup_episodes: int = setting(
        0,
        NATURAL,
        "The number of episodes that each MPI rank plays before the first rollout, only to fit"
        " the statistics of `normalize_obs`.",
    )
    gae_lambda: Coefficient = setting(
        0.95,
        FRACTION_COEF,
        "The lambda of generalised advantage estimation (GAE), which trades bias for variance.",
    )
    normalize_advantage: bool = setting(
        True, BOOLEAN, "Standardise the advantages of each batch that the policy trains on."
    )
    ent_coef: Coefficient = setting(0.0, NOT_NEGATIVE_COEF, "The weight of the entropy bonus.")
    std_mode: str = setting(
        "learned",
        choice("learned", "fixed", "state_dependent"),
        "The source of the log standard deviation for `Box` actions: a `learned` parameter for"
        " each dimension, a `fixed` constant, or a `state_dependent` extra head on the actor.",
    )
    bounds_loss_coef: Coefficient = setting(
        0.0,
        NOT_NEGATIVE_COEF,
        "The weight of a penalty on Gaussian means that lie outside the bounds of `Box` actions.",
    )

    rnn: str | None = setting(
        None,
        optional(choice("lstm", "gru")),
        "The type of recurrent layer to insert before the hidden layers. `none` keeps the"
        " networks feed-forward.",
    )
    rnn_size: int = setting(
        64, integer(1, 2**16), "The number of units in the recurrent layer, if `rnn` is set."
    )
    rnn_for: str = setting(
        "both",
        choice("both", "actor", "critic"),
        "The networks that get a recurrent layer, if `rnn` is set.",
    )
    sequence_length: int = setting(
        32,
        COUNT,
        "The largest number of steps in truncated backpropagation through time, if `rnn` is set.",
    )

    baseline: str = setting(
        "mlp",
        choice("mlp", "linear"),
        "The type of critic: `mlp` is a neural network, and `linear` is a least-squares fit on"
        " features of the observation and the step number.",
    )
    baseline_fit: str = setting(
        "previous",
        choice("previous", "current", "both"),
        "The data that the critic was last fitted on when it gives a rollout's advantages: the"
        " `previous` rollout, the `current` rollout, or `both`. With `current` or `both`, the"
        " critic is separate, with its own optimiser.",
    )
    value_target: str = setting(
        "gae",
        choice("gae", "reward_to_go"),
        "The critic's regression target: `gae` is the advantage plus the value, and"
        " `reward_to_go` is the discounted sum of rewards.",
    )
    vf_coef: Coefficient = setting(0.5, NOT_NEGATIVE_COEF, "The weight of the value loss.")
    clip_range_vf: Coefficient | None = setting(
        None,
        optional(POSITIVE_COEF),
        "In the value loss, clip the critic's output to within this distance of its value before"
        " the update. `none` turns clipping off.",
    )
    critic_learning_rate: Coefficient | None = setting(
        None,
        optional(NOT_NEGATIVE_COEF),
        "The critic's learning rate, which by default is the actor's. Setting a value makes the"
        " critic separate, with its own optimiser.",
    )
    n_critic_updates: int | None = setting(
        None,
        optional(COUNT),
        "The number of passes that the critic makes over each rollout, which by default is the"
        " actor's number. Setting a value makes the critic separate, with its own optimiser.",
    )
    critic_batch_size: int | None = setting(
        None,
        optional(COUNT),
        "The number of samples in the critic's minibatches, which by default is the actor's"
        " number. Setting a value makes the critic separate, with its own optimiser.",
    )
    critic_max_grad_norm: Coefficient | None = setting(
        None,
        optional(POSITIVE_COEF),
        "The norm to which the critic's gradients are clipped, which by default is"
        " `max_grad_norm`. Setting a value makes the critic separate, with its own optimiser.",
    )
    critic_sees_actions: bool = setting(
        False,
        BOOLEAN,
        "In a multi-agent environment, also give the critic the other agents' actions. This"
        " requires `central_critic`.",
    )
    actor_value_head: bool = setting(
        False,
        BOOLEAN,
        "Also train an extra head on the actor to predict the returns. This requires a separate"
        " critic, which is a critic with its own optimiser.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shared_trunk and (reason := self._separate_critic_cause()):
            raise FastRLError(f"{reason} a critic of its own: turn shared_trunk off")
        if self.use_sde and self.std_mode != "learned":
            raise FastRLError(
                f"use_sde gives the standard deviation, so std_mode cannot be {self.std_mode}"
            )
        if self.critic_sees_actions and not self.central_critic:
            raise FastRLError("critic_sees_actions needs central_critic")
        if self.actor_value_head and not self.separate_critic:
            raise FastRLError(
                "actor_value_head needs a critic that stands apart from the actor, with its own"
                " optimiser: set central_critic or critic_learning_rate"
            )
        if self.rnn and self.rnn_for == "critic" and self.baseline == "linear":
            raise FastRLError("rnn_for is critic, but baseline linear is no network")
        if self.baseline_fit == "both" and self.clip_range_vf is not None:
            raise FastRLError(
                "clip_range_vf keeps the critic near its outputs on one rollout, so it cannot go"
                " with baseline_fit both"
            )

    def _separate_critic_cause(self) -> str | None:
        """What makes the critic separate, if anything, worded to start an error message."""
        if self.critic_is_always_separate:
            return "this algorithm needs"
        if self.critic_learning_rate is not None or self.n_critic_updates is not None:
            return "critic_learning_rate and n_critic_updates need"
        if self.critic_batch_size is not None or self.critic_max_grad_norm is not None:
            return "critic_batch_size and critic_max_grad_norm need"
        if self.central_critic:
            return "central_critic needs"
        if self.baseline == "linear":
            return "baseline linear is"
        if self.baseline_fit != "previous":
            return f"baseline_fit {self.baseline_fit} needs"
        return None

    def unused(self, *, continuous: bool) -> dict[str, str]:
        reasons = super().unused(continuous=continuous) | self.unused_by_sde()
        if not continuous:
            reasons |= dict.fromkeys(("std_mode", "bounds_loss_coef"), "the actions are discrete")
        if self.batch_episodes is not None:
            reasons["n_steps"] = "batch_episodes is set"
        if self.rnn is None:
            reasons |= dict.fromkeys(("rnn_size", "rnn_for", "sequence_length"), "rnn is none")
        if not self.normalizes_inputs:
            reasons["warmup_episodes"] = "normalize_obs is off"
        if self.baseline == "linear":
            network_settings = ("critic_net_arch", "critic_learning_rate", "n_critic_updates")
            sgd_settings = ("critic_batch_size", "critic_max_grad_norm", "vf_coef", "clip_range_vf")
            reasons |= dict.fromkeys(network_settings + sgd_settings, "the baseline is linear")
        return reasons

    @property
    def separate_critic(self) -> bool:
        return self._separate_critic_cause() is not None

    @property
    def network_spec(self) -> NetworkSpec:
        has_rnn, is_linear = self.rnn is not None, self.baseline == "linear"
        return NetworkSpec(
            std_mode=self.std_mode,
            sde=self.sde_spec(follows_episodes=self.batch_episodes is not None),
            separate_critic=self.separate_critic,
            copies_encoder=self.critic_is_always_separate,
            linear_baseline=is_linear,
            auxiliary_head=self.actor_value_head,
            other_actions=self.critic_sees_actions,
            rnn=self.rnn,
            rnn_size=self.rnn_size,
            recurrent_actor=has_rnn and self.rnn_for != "critic",
            recurrent_critic=has_rnn and self.rnn_for != "actor" and not is_linear,
        )

    @property
    def collects_whole_episodes(self) -> bool:
        return bool(self.batch_episodes or (self.warmup_episodes and self.normalizes_inputs))

    def resolved(self) -> dict[str, Any]:
        return {} if self.batch_episodes else {"n_steps": self.rollout_steps}

    @property
    def rollout_steps(self) -> int:
        if self.batch_episodes is not None:
            return _EPISODE_CHUNK_STEPS
        return self.n_steps or max(_DEFAULT_ROLLOUT_SAMPLES // self.n_envs, _MIN_DEFAULT_STEPS)

    @property
    def passes(self) -> int:
        raise NotImplementedError

    @property
    def minibatch_rows(self) -> int:
        """With `batch_episodes`, this is a guess, because the episodes' lengths are not known."""
        if self.batch_episodes is not None:
            return self.batch_size or _DEFAULT_ROLLOUT_SAMPLES
        samples = self.rollout_steps * self.n_envs
        return min(self.batch_size or samples, samples)
