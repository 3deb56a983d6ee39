"""The settings that every algorithm has."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from fastrl._config.fields import (
    BOOLEAN,
    COUNT,
    DEVICE,
    FINITE,
    FRACTION_COEF,
    KEYWORDS,
    NAMES,
    NATURAL,
    NOT_NEGATIVE_COEF,
    POSITIVE,
    POSITIVE_COEF,
    SIZES,
    choice,
    integer,
    number,
    optional,
    setting,
    text,
)
from fastrl._config.schedules import Budget, Coefficient
from fastrl._utils.errors import FastRLError

DEFAULT_N_ENVS = 8
# Where a checkpoint was written says nothing about where it is loaded.
MACHINE_SETTINGS = ("device", "threads", "env_workers", "strict")
# Ranks may differ in these, and must agree on all others.
SETTINGS_OF_A_RANK = (
    *MACHINE_SETTINGS,
    *("seed", "preset", "n_envs", "env_kwargs", "max_episode_steps", "env_backend", "net_backend"),
)
ENV_BACKEND = choice("auto", "native", "gymnasium", "envpool", "pettingzoo")


class NetworkSpec(NamedTuple):
    """What an algorithm needs of its networks."""

    std_mode: str = "learned"
    separate_critic: bool = False
    """With an optimiser of its own."""
    copies_encoder: bool = False
    """Such a critic gets its own, where otherwise an encoder would be refused."""
    linear_baseline: bool = False
    auxiliary_head: bool = False
    other_actions: bool = False
    rnn: str | None = None
    rnn_size: int = 0
    recurrent_actor: bool = False
    recurrent_critic: bool = False


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    adam_epsilon: ClassVar[float] = 1e-5

    total_timesteps: int | None = setting(
        None,
        optional(COUNT),
        "Environment steps of the whole run, on all ranks. Schedules span them.",
    )
    total_episodes: int | None = setting(
        None, optional(COUNT), "The same in episodes. With both, the first to be reached counts."
    )
    seed: int = setting(
        0, NATURAL, "Decides the weights, the episodes, the actions and the shuffling."
    )
    preset: bool = setting(
        True, BOOLEAN, "Start from the built-in settings for this environment id, if it has any."
    )
    strict: bool = setting(
        False, BOOLEAN, "Make any stand-in an error, such as for a retired id or a missing GPU."
    )

    n_envs: int = setting(
        DEFAULT_N_ENVS,
        COUNT,
        "Copies of the environment on each rank. An environment object brings its own count.",
    )
    env_kwargs: dict[str, Any] = setting({}, KEYWORDS, "Keyword arguments for an environment id.")
    env_backend: str = setting(
        "auto", ENV_BACKEND, "What simulates an id; auto takes the native version if there is one."
    )
    env_workers: int = setting(
        0, integer(0, 1024), "Processes that step the environments; 0 steps them in this one."
    )
    max_episode_steps: int | None = setting(
        None, optional(COUNT), "Truncate episodes at this length. It replaces an id's own limit."
    )

    use_masks: bool = setting(True, BOOLEAN, "Apply the environment's action masks, if it has any.")
    central_critic: bool = setting(
        False, BOOLEAN, "The critic also reads a privileged state, which the actor never sees."
    )
    state_key: str = setting(
        "state", text("KEY"), "That state's key in the observation or the info; or else state()."
    )
    self_play: bool | None = setting(
        None,
        optional(BOOLEAN),
        "Take one seat of a game, against frozen snapshots; none does if it is played in turns.",
    )
    pool_size: int = setting(16, integer(1, 10_000), "How many of those snapshots are kept.")
    promotion_games: int = setting(200, COUNT, "Games against the newest for each verdict.")
    promotion_score: float = setting(
        0.1, FINITE, "A mean return above this in those games makes the policy the newest."
    )

    frame_stack: int = setting(
        1, integer(1, 1024), "How many of the latest observations the networks see."
    )
    obs_differences: int = setting(
        0, integer(0, 2), "Append each observation's first, or first and second, differences."
    )
    reward_shift: float = setting(0.0, FINITE, "Added to the rewards that training sees.")
    reward_scale: float = setting(1.0, POSITIVE, "Multiplies them, after the shift.")
    reward_clip: float | None = setting(
        None, optional(POSITIVE), "Limits their size, after the scale and any normalisation."
    )

    batch_size: int | None = setting(
        64, optional(COUNT), "Rows per minibatch on each rank; none takes the whole rollout."
    )
    learning_rate: Coefficient = setting(3e-4, NOT_NEGATIVE_COEF, "The optimiser's step size.")
    max_grad_norm: Coefficient | None = setting(
        0.5, optional(POSITIVE_COEF), "Gradients are clipped to this norm."
    )
    weight_decay: Coefficient = setting(0.0, NOT_NEGATIVE_COEF, "Decoupled, as in AdamW.")

    gamma: Coefficient = setting(0.99, FRACTION_COEF, "The discount.")

    device: str = setting(
        "auto", DEVICE, "Where training runs; auto takes a GPU if that is likely faster."
    )
    threads: int | None = setting(
        None,
        optional(integer(1, 1024)),
        "Compute threads; none takes this rank's share of the processors.",
    )
    net_backend: str = setting(
        "auto", choice("auto", "native", "torch"), "The compiled MLP, or torch with autograd."
    )
    net_arch: tuple[int, ...] = setting((64, 64), SIZES, "Hidden layer sizes.")
    critic_net_arch: tuple[int, ...] | None = setting(
        None, optional(SIZES), "The critic's hidden layer sizes, if not net_arch."
    )
    cnn: bool | None = setting(
        None, optional(BOOLEAN), "Read uint8 images with a CNN; none does if there are any."
    )
    shared_trunk: bool = setting(
        False, BOOLEAN, "Actor and critic share the hidden layers and have linear heads."
    )
    activation: str = setting("tanh", choice("tanh", "relu", "elu"), "Of the hidden layers.")
    ortho_init: bool = setting(
        True, BOOLEAN, "Start from orthogonal weights, or else from torch's uniform ones."
    )
    log_std_init: float = setting(
        0.0, number(-20, 20), "The log standard deviation of Box actions, at the start."
    )

    normalize_obs: bool = setting(
        False, BOOLEAN, "Standardise observations by running statistics, and clip them to 10."
    )
    norm_obs_keys: tuple[str, ...] | None = setting(
        None, optional(NAMES), "The keys of a Dict observation that it applies to; none is all."
    )
    normalize_state: bool | None = setting(
        None, optional(BOOLEAN), "The same for what a central critic reads; none is normalize_obs."
    )
    normalize_reward: bool = setting(
        False, BOOLEAN, "Divide rewards by the running spread of the discounted return."
    )
    normalize_value: bool = setting(
        False, BOOLEAN, "Fit the critic to targets standardised by running statistics."
    )

    def __post_init__(self) -> None:
        if self.shared_trunk and self.critic_net_arch is not None:
            raise FastRLError("critic_net_arch needs a critic of its own: turn shared_trunk off")
        if self.env_workers > self.n_envs:
            raise FastRLError(
                f"env_workers ({self.env_workers}) is more than n_envs ({self.n_envs})"
            )

    @property
    def budget(self) -> Budget:
        return Budget(self.total_timesteps, self.total_episodes)

    def unused(self, *, continuous: bool) -> dict[str, str]:
        """Settings that the others, or the kind of action, leave without effect, and why."""
        reasons = {} if continuous else {"log_std_init": "the actions are discrete"}
        if not self.central_critic:
            reasons |= dict.fromkeys(("state_key", "normalize_state"), "central_critic is off")
        if not self.normalizes_inputs:
            reasons["norm_obs_keys"] = "normalize_obs is off"
        return reasons

    @property
    def normalizes_inputs(self) -> bool:
        return self.normalize_obs or self.normalizes_state

    @property
    def normalizes_state(self) -> bool:
        asked = self.normalize_obs if self.normalize_state is None else self.normalize_state
        return asked and self.central_critic

    def resolved(self) -> dict[str, Any]:
        """The values that it has worked out, for settings that may be none."""
        return {}

    @property
    def network_spec(self) -> NetworkSpec:
        return NetworkSpec()

    @property
    def rms_prop_epsilon(self) -> float | None:
        """None takes Adam."""
        return None

    @property
    def rollout_steps(self) -> int:
        """Those that the collector takes at a time."""
        raise NotImplementedError

    @property
    def minibatch_rows(self) -> int:
        raise NotImplementedError

    @property
    def passes(self) -> float:
        """How often a collected row is trained on."""
        raise NotImplementedError
