"""PPO's settings. Names that Stable-Baselines3 has mean what they mean there."""

from dataclasses import dataclass

from fastrl._errors import FastRLError
from fastrl._settings.agent import AgentSettings
from fastrl._settings.kinds import BOOLEAN, COUNT, choice, coefficient, optional
from fastrl._settings.schedule import Coefficient
from fastrl._settings.schema import setting

_DEFAULT_ROLLOUT_ROWS = 2048
_FEWEST_DEFAULT_STEPS = 16
_FRACTION = coefficient(0, 1)
_NOT_NEGATIVE = coefficient(0)
_POSITIVE = coefficient(0, above_low=True)


@dataclass(frozen=True, kw_only=True)
class PPOSettings(AgentSettings):
    n_steps: int | None = setting(
        None,
        optional(COUNT),
        "Steps of each environment per rollout; none takes 2048 / n_envs, and at least 16.",
    )
    batch_size: int | None = setting(
        64, optional(COUNT), "Rows per minibatch on each rank; none takes the whole rollout."
    )
    n_epochs: int = setting(10, COUNT, "Passes over each rollout.")
    learning_rate: Coefficient = setting(3e-4, _NOT_NEGATIVE, "Adam's step size.")
    gamma: Coefficient = setting(0.99, _FRACTION, "The discount.")
    gae_lambda: Coefficient = setting(0.95, _FRACTION, "The decay of the advantage trace.")
    value_target: str = setting(
        "gae",
        choice("gae", "reward_to_go"),
        "What the critic fits: advantages plus values, or discounted rewards.",
    )
    clip_range: Coefficient = setting(0.2, _POSITIVE, "How far the probability ratio may leave 1.")
    clip_range_vf: Coefficient | None = setting(
        None, optional(_POSITIVE), "How far the critic's output may move in one update."
    )
    normalize_advantage: bool = setting(True, BOOLEAN, "Standardise each minibatch's advantages.")
    ent_coef: Coefficient = setting(0.0, _NOT_NEGATIVE, "The weight of the entropy bonus.")
    vf_coef: Coefficient = setting(0.5, _NOT_NEGATIVE, "The weight of the value loss.")
    max_grad_norm: Coefficient | None = setting(
        0.5, optional(_POSITIVE), "Gradients are clipped to this norm."
    )
    weight_decay: Coefficient = setting(0.0, _NOT_NEGATIVE, "Decoupled, as in AdamW.")
    target_kl: Coefficient | None = setting(
        None, optional(_POSITIVE), "End an update when a minibatch's KL passes 1.5 times this."
    )
    desired_kl: Coefficient | None = setting(
        None, optional(_POSITIVE), "Adapt the learning rate, to keep the KL near this."
    )
    adapt_every: str = setting(
        "minibatch", choice("minibatch", "epoch"), "How often desired_kl adapts the rate."
    )
    critic_learning_rate: Coefficient | None = setting(
        None, optional(_NOT_NEGATIVE), "Gives the critic its own optimiser, with this step size."
    )
    n_critic_updates: int | None = setting(
        None, optional(COUNT), "Gives the critic its own optimiser, with this many passes."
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
        if self.shared_trunk and self.separate_critic:
            raise FastRLError(
                "critic_learning_rate and n_critic_updates need a critic of its own:"
                " turn shared_trunk off"
            )

    @property
    def separate_critic(self) -> bool:
        return self.critic_learning_rate is not None or self.n_critic_updates is not None

    @property
    def rollout_steps(self) -> int:
        return self.n_steps or max(_DEFAULT_ROLLOUT_ROWS // self.n_envs, _FEWEST_DEFAULT_STEPS)

    @property
    def minibatch_rows(self) -> int:
        rows = self.rollout_steps * self.n_envs
        return min(self.batch_size or rows, rows)

    @property
    def passes(self) -> int:
        return self.n_epochs
