"""The settings that every algorithm has."""

from dataclasses import dataclass
from typing import Any

from fastrl._errors import FastRLError
from fastrl._settings.budget import Budget
from fastrl._settings.kinds import (
    BOOLEAN,
    COUNT,
    DEVICE,
    FINITE,
    KEYWORDS,
    NATURAL,
    POSITIVE,
    SIZES,
    choice,
    integer,
    number,
    optional,
)
from fastrl._settings.schema import setting

DEFAULT_N_ENVS = 8
# Where a checkpoint was written says nothing about where it is loaded.
MACHINE_SETTINGS = ("device", "threads", "env_workers", "strict")
# Ranks may differ in these, and must agree on all others.
SETTINGS_OF_A_RANK = (
    *MACHINE_SETTINGS,
    *("seed", "preset", "n_envs", "env_kwargs", "max_episode_steps", "env_backend", "net_backend"),
)
ENV_BACKEND = choice("auto", "native", "gymnasium", "envpool")


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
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
        return {} if continuous else {"log_std_init": "the actions are discrete"}

    @property
    def separate_critic(self) -> bool:
        """Whether the critic has an optimiser of its own."""
        return False

    @property
    def minibatch_rows(self) -> int:
        raise NotImplementedError

    @property
    def passes(self) -> int:
        """How often a collected row is trained on."""
        raise NotImplementedError
