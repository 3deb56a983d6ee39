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
from fastrl._utils.errors import FastRLError

_DEFAULT_ROLLOUT_ROWS = 2048
_FEWEST_DEFAULT_STEPS = 16
# Whole episodes are collected in pieces of this many steps.
_STEPS_OF_A_PIECE = 64


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(AgentSettings):
    critic_is_always_separate: ClassVar[bool] = False

    n_steps: int | None = setting(
        None,
        optional(COUNT),
        "Steps of each environment per rollout; none takes 2048 / n_envs, and at least 16.",
    )
    batch_episodes: int | None = setting(
        None, optional(COUNT), "Make each rank's rollout this many whole episodes instead."
    )
    warmup_episodes: int = setting(
        0, NATURAL, "Episodes that each rank plays for normalize_obs before the first rollout."
    )
    gae_lambda: Coefficient = setting(0.95, FRACTION_COEF, "The decay of the advantage trace.")
    normalize_advantage: bool = setting(True, BOOLEAN, "Standardise each batch's advantages.")
    ent_coef: Coefficient = setting(0.0, NOT_NEGATIVE_COEF, "The weight of the entropy bonus.")
    std_mode: str = setting(
        "learned",
        choice("learned", "fixed", "state_dependent"),
        "Where the standard deviation of Box actions comes from.",
    )
    bounds_loss_coef: Coefficient = setting(
        0.0, NOT_NEGATIVE_COEF, "The weight of a penalty on means beyond the actions' bounds."
    )

    rnn: str | None = setting(
        None, optional(choice("lstm", "gru")), "A recurrent layer before the hidden layers."
    )
    rnn_size: int = setting(64, integer(1, 2**16), "Its units.")
    rnn_for: str = setting("both", choice("both", "actor", "critic"), "Who gets one.")
    sequence_length: int = setting(32, COUNT, "The most steps that gradients go back through it.")

    baseline: str = setting(
        "mlp",
        choice("mlp", "linear"),
        "The critic: a network, or a least-squares fit on observation and time features.",
    )
    baseline_fit: str = setting(
        "previous",
        choice("previous", "current", "both"),
        "The rollouts that the critic was last fitted on when it gives a rollout's advantages.",
    )
    value_target: str = setting(
        "gae",
        choice("gae", "reward_to_go"),
        "What the critic fits: advantages plus values, or discounted rewards.",
    )
    vf_coef: Coefficient = setting(0.5, NOT_NEGATIVE_COEF, "The weight of the value loss.")
    clip_range_vf: Coefficient | None = setting(
        None, optional(POSITIVE_COEF), "How far the critic's output may move in one update."
    )
    critic_learning_rate: Coefficient | None = setting(
        None,
        optional(NOT_NEGATIVE_COEF),
        "Gives the critic its own optimiser, with this step size.",
    )
    n_critic_updates: int | None = setting(
        None, optional(COUNT), "Gives the critic its own optimiser, with this many passes."
    )
    critic_batch_size: int | None = setting(
        None, optional(COUNT), "Gives the critic its own optimiser, with minibatches of this size."
    )
    critic_max_grad_norm: Coefficient | None = setting(
        None, optional(POSITIVE_COEF), "Gives the critic its own optimiser, with this clipping."
    )
    critic_sees_actions: bool = setting(
        False, BOOLEAN, "A central critic also reads what the other agents do."
    )
    actor_value_head: bool = setting(
        False, BOOLEAN, "Beside a critic that stands apart, fit a value head on the actor too."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shared_trunk and (reason := self._why_separate()):
            raise FastRLError(f"{reason} a critic of its own: turn shared_trunk off")
        if self.critic_sees_actions and not self.central_critic:
            raise FastRLError("critic_sees_actions needs central_critic")
        if self.actor_value_head and not self.separate_critic:
            raise FastRLError(
                "actor_value_head needs a critic that stands apart, as central_critic's does"
            )
        if self.rnn and self.rnn_for == "critic" and self.baseline == "linear":
            raise FastRLError("rnn_for is critic, but baseline linear is no network")
        if self.baseline_fit == "both" and self.clip_range_vf is not None:
            raise FastRLError(
                "clip_range_vf holds the critic near its outputs on one rollout, so it cannot go"
                " with baseline_fit both"
            )

    def _why_separate(self) -> str | None:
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
        return (
            None if self.baseline_fit == "previous" else f"baseline_fit {self.baseline_fit} needs"
        )

    def unused(self, *, continuous: bool) -> dict[str, str]:
        reasons = super().unused(continuous=continuous)
        if not continuous:
            reasons |= dict.fromkeys(("std_mode", "bounds_loss_coef"), "the actions are discrete")
        if self.batch_episodes is not None:
            reasons["n_steps"] = "batch_episodes is set"
        if self.rnn is None:
            reasons |= dict.fromkeys(("rnn_size", "rnn_for", "sequence_length"), "rnn is none")
        if not self.normalizes_inputs:
            reasons["warmup_episodes"] = "normalize_obs is off"
        if self.baseline == "linear":
            of_a_network = ("critic_net_arch", "critic_learning_rate", "n_critic_updates")
            of_its_steps = ("critic_batch_size", "critic_max_grad_norm", "vf_coef", "clip_range_vf")
            reasons |= dict.fromkeys(of_a_network + of_its_steps, "the baseline is linear")
        return reasons

    @property
    def separate_critic(self) -> bool:
        return self._why_separate() is not None

    @property
    def network_spec(self) -> NetworkSpec:
        has_rnn, is_linear = self.rnn is not None, self.baseline == "linear"
        return NetworkSpec(
            std_mode=self.std_mode,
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
            return _STEPS_OF_A_PIECE
        return self.n_steps or max(_DEFAULT_ROLLOUT_ROWS // self.n_envs, _FEWEST_DEFAULT_STEPS)

    @property
    def passes(self) -> int:
        raise NotImplementedError

    @property
    def minibatch_rows(self) -> int:
        """For whole episodes, whose lengths nobody knows yet, this is a guess."""
        if self.batch_episodes is not None:
            return self.batch_size or _DEFAULT_ROLLOUT_ROWS
        rows = self.rollout_steps * self.n_envs
        return min(self.batch_size or rows, rows)
