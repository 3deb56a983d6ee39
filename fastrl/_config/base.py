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
    WRAPPERS,
    choice,
    integer,
    number,
    optional,
    setting,
    text,
)
from fastrl._config.schedules import Budget, Coefficient
from fastrl._config.sde import SdeSpec
from fastrl._config.wrappers import Wrappers
from fastrl._utils.errors import FastRLError

DEFAULT_N_ENVS = 8
# These depend on the machine, so loading a checkpoint does not restore them.
MACHINE_SETTINGS = ("device", "threads", "env_workers", "strict")
# MPI ranks may differ in these settings, and must agree on all the others.
SETTINGS_OF_A_RANK = (
    *MACHINE_SETTINGS,
    *("seed", "preset", "n_envs", "env_kwargs", "max_episode_steps", "env_backend", "net_backend"),
)
ENV_BACKEND = choice("auto", "native", "numba", "gymnasium", "envpool", "pettingzoo", "ale")


class NetworkSpec(NamedTuple):
    """The parts and heads that an algorithm needs the network builder to make."""

    std_mode: str = "learned"
    sde: SdeSpec | None = None
    """With gSDE, this decides the standard deviation."""
    separate_critic: bool = False
    """Whether the critic is trained apart from the actor, with its own optimiser."""
    copies_encoder: bool = False
    """Whether a separate critic gets a copy of the user's encoder. If not, an encoder is refused.
    """
    linear_baseline: bool = False
    auxiliary_head: bool = False
    """Whether the actor has an extra head that predicts the value."""
    other_actions: bool = False
    """Whether the critic's input includes the other agents' actions."""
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
        "The number of environment steps to train for, summed over all environment instances and"
        " MPI ranks. If no limit is set, `fastrl train` uses the preset's, or else a million.",
    )
    total_episodes: int | None = setting(
        None,
        optional(COUNT),
        "The number of episodes to train for, summed over all MPI ranks. If `total_timesteps` is"
        " also set, training ends at whichever limit it reaches first.",
    )
    seed: int = setting(
        0,
        NATURAL,
        "The random seed for the initial weights, the environments, the actions and the"
        " minibatches.",
    )
    preset: bool = setting(
        True,
        BOOLEAN,
        "Use the preset, which is fastrl's tuned settings for this algorithm and environment id,"
        " if there is one. A setting that you pass overrides the preset.",
    )
    strict: bool = setting(
        False,
        BOOLEAN,
        "Raise an error where fastrl would otherwise warn and use a fallback, such as the CPU for"
        " a missing GPU, or the successor of a retired environment id.",
    )

    n_envs: int = setting(
        DEFAULT_N_ENVS,
        COUNT,
        "The number of environment instances on each MPI rank. An environment object that you"
        " pass in Python has its own number.",
    )
    env_kwargs: dict[str, Any] = setting(
        {},
        KEYWORDS,
        "The keyword arguments for making the environment from its id, class or function.",
    )
    env_wrapper: Wrappers = setting(
        (),
        WRAPPERS,
        "The Gymnasium wrappers to put around each environment instance, innermost first. Each is"
        " a name `module.Class` with any arguments, or in Python a class or a function.",
    )
    env_backend: str = setting(
        "auto",
        ENV_BACKEND,
        "The simulator that runs an environment id. `auto` chooses fastrl's compiled `native`"
        " version if possible, `numba` for a `CompiledEnv`, `ale` for Atari, and otherwise"
        " Gymnasium or PettingZoo.",
    )
    env_workers: int = setting(
        0,
        integer(0, 1024),
        "The number of subprocesses that step the environment instances, as in `SubprocVecEnv`."
        " `0` steps them in the training process.",
    )
    max_episode_steps: int | None = setting(
        None,
        optional(COUNT),
        "Truncate episodes after this many steps, in place of the time limit that the environment"
        " id is registered with.",
    )
    atari_preprocessing: bool | None = setting(
        None,
        optional(BOOLEAN),
        "Give an Atari game the standard preprocessing: grey 84 x 84 frames, a frame skip of 4,"
        " no-op starts and an episode for each life, with `frame_stack` 4 and `reward_clip` 1. By"
        " default, it is on for ale-py's ids, unless you pass wrappers or modules of your own.",
    )

    use_masks: bool = setting(
        True,
        BOOLEAN,
        "Apply the environment's action masks to discrete actions, if the environment provides"
        " masks.",
    )
    central_critic: bool = setting(
        False,
        BOOLEAN,
        "Give the critic a privileged state, which the actor never sees, as well as the"
        " observation. By default, it is on for a batched simulator with a group for the critic.",
    )
    state_key: str = setting(
        "state",
        text("KEY"),
        "The key of the observation or of `info` that holds the privileged state for"
        " `central_critic`. If neither has the key, fastrl calls `env.state()`. By default, an"
        " observation's key `privileged_state` or `critic` comes first.",
    )
    self_play: bool | None = setting(
        None,
        optional(BOOLEAN),
        "In a multi-agent environment, control one player and train against frozen snapshots of"
        " the policy. By default, self-play is on if the environment can only be played in turns.",
    )
    pool_size: int = setting(
        16,
        integer(1, 10_000),
        "The largest number of policy snapshots that self-play keeps as opponents.",
    )
    promotion_games: int = setting(
        200,
        COUNT,
        "The number of self-play games against the newest opponent between two checks of whether"
        " the policy should join the opponent pool.",
    )
    promotion_score: float = setting(
        0.1,
        FINITE,
        "The mean return against the newest self-play opponent above which a snapshot of the"
        " policy joins the opponent pool.",
    )

    frame_stack: int = setting(
        1,
        integer(1, 1024),
        "The number of most recent observations that are stacked to form the networks' input.",
    )
    obs_differences: int = setting(
        0,
        integer(0, 2),
        "`1` appends to each observation its difference from the previous observation. `2` also"
        " appends the second difference, and `0` appends nothing.",
    )
    reward_shift: float = setting(
        0.0,
        FINITE,
        "The constant that training adds to each reward, before `reward_scale` is applied. Logged"
        " returns stay raw.",
    )
    reward_scale: float = setting(
        1.0,
        POSITIVE,
        "The factor by which training multiplies each reward, after `reward_shift` is added."
        " Logged returns stay raw.",
    )
    reward_clip: float | None = setting(
        None,
        optional(POSITIVE),
        "Clip each training reward to plus or minus this value, after any scaling and"
        " normalisation. `none` turns clipping off.",
    )

    batch_size: int | None = setting(
        64,
        optional(COUNT),
        "The number of samples in a minibatch on each MPI rank. `none` uses the whole rollout.",
    )
    learning_rate: Coefficient = setting(3e-4, NOT_NEGATIVE_COEF, "The optimiser's learning rate.")
    max_grad_norm: Coefficient | None = setting(
        0.5,
        optional(POSITIVE_COEF),
        "The norm to which gradients are clipped. `none` turns clipping off.",
    )
    weight_decay: Coefficient = setting(
        0.0, NOT_NEGATIVE_COEF, "The coefficient of decoupled weight decay, as in AdamW."
    )

    gamma: Coefficient = setting(0.99, FRACTION_COEF, "The discount factor.")

    device: str = setting(
        "auto",
        DEVICE,
        "The device to train on. `auto` chooses a GPU if that is likely to be faster.",
    )
    threads: int | None = setting(
        None,
        optional(integer(1, 1024)),
        "The number of CPU threads on each MPI rank. By default, the ranks divide the usable"
        " processors.",
    )
    net_backend: str = setting(
        "auto",
        choice("auto", "native", "torch"),
        "The implementation of the networks: `native` is fastrl's compiled layers, and `torch` uses"
        " autograd. `auto` chooses `native` if it supports the network.",
    )
    net_arch: tuple[int, ...] = setting(
        (64, 64), SIZES, "The sizes of the hidden layers of the actor and the critic."
    )
    critic_net_arch: tuple[int, ...] | None = setting(
        None,
        optional(SIZES),
        "The sizes of the critic's hidden layers. By default, the critic uses `net_arch`.",
    )
    cnn: bool | None = setting(
        None,
        optional(BOOLEAN),
        "Use a CNN for uint8 image observations. By default, one is used whenever the observation"
        " contains an image.",
    )
    shared_trunk: bool = setting(
        False,
        BOOLEAN,
        "Make the actor and the critic share their hidden layers, each with a linear head.",
    )
    activation: str = setting(
        "tanh",
        choice("tanh", "relu", "elu", "gelu", "silu", "leaky_relu"),
        "The activation function of the hidden layers.",
    )
    layer_norm: bool = setting(
        False, BOOLEAN, "Apply layer normalisation to each hidden layer, before its activation."
    )
    residual_blocks: int = setting(
        0,
        integer(0, 256),
        "The number of SimBa's residual blocks that take the place of the last hidden layer's"
        " activation. They have that layer's width, and a layer normalisation follows them.",
    )
    ortho_init: bool = setting(
        True,
        BOOLEAN,
        "Initialise the weights orthogonally. If this is off, they are initialised as in"
        " `nn.Linear`.",
    )
    log_std_init: float = setting(
        0.0,
        number(-20, 20),
        "The initial log standard deviation of the Gaussian policy for `Box` actions.",
    )

    normalize_obs: bool = setting(
        False,
        BOOLEAN,
        "Standardise observations with a running mean and variance, and clip them, as"
        " `VecNormalize` does.",
    )
    clip_obs: float = setting(
        10.0, POSITIVE, "Standardised observations are clipped to plus or minus this value."
    )
    norm_obs_keys: tuple[str, ...] | None = setting(
        None,
        optional(NAMES),
        "The keys of a `Dict` observation that `normalize_obs` standardises. By default, every"
        " key is standardised.",
    )
    normalize_state: bool | None = setting(
        None,
        optional(BOOLEAN),
        "Standardise the privileged state of `central_critic` with a running mean and variance."
        " By default, the state is standardised if `normalize_obs` is on.",
    )
    normalize_reward: bool = setting(
        False,
        BOOLEAN,
        "Divide rewards by the running standard deviation of the discounted return, as"
        " `VecNormalize` does.",
    )
    normalize_value: bool = setting(
        False,
        BOOLEAN,
        "Train the critic on value targets that are standardised with a running mean and variance.",
    )

    def __post_init__(self) -> None:
        if self.shared_trunk and self.critic_net_arch is not None:
            raise FastRLError(
                "critic_net_arch needs a critic with its own layers: turn shared_trunk off"
            )
        if self.residual_blocks and not self.net_arch:
            raise FastRLError("residual_blocks are as wide as the last of net_arch, which is empty")
        if self.env_workers > self.n_envs:
            raise FastRLError(
                f"env_workers ({self.env_workers}) is more than n_envs ({self.n_envs})"
            )

    @property
    def budget(self) -> Budget:
        return Budget(self.total_timesteps, self.total_episodes)

    def unused(self, *, continuous: bool) -> dict[str, str]:
        """Maps each setting that has no effect, given the other settings, to the reason.

        `continuous` says whether the action space has a `Box` part.
        """
        reasons = {} if continuous else {"log_std_init": "the actions are discrete"}
        if not self.central_critic:
            reasons |= dict.fromkeys(("state_key", "normalize_state"), "central_critic is off")
        if not self.normalizes_inputs:
            reasons |= dict.fromkeys(("norm_obs_keys", "clip_obs"), "normalize_obs is off")
        activated = max(len(self.net_arch), len(self.critic_net_arch or ()))
        if activated <= min(self.residual_blocks, 1):
            reasons["layer_norm"] = "no hidden layer has an activation of its own"
        return reasons

    @property
    def normalizes_inputs(self) -> bool:
        return self.normalize_obs or self.normalizes_state

    @property
    def normalizes_state(self) -> bool:
        is_on = self.normalize_obs if self.normalize_state is None else self.normalize_state
        return is_on and self.central_critic

    def resolved(self) -> dict[str, Any]:
        """The values that are actually used for settings whose `None` means a computed default."""
        return {}

    @property
    def network_spec(self) -> NetworkSpec:
        return NetworkSpec()

    @property
    def rms_prop_epsilon(self) -> float | None:
        """RMSprop's epsilon, or `None` if the optimiser is Adam."""
        return None

    @property
    def rollout_steps(self) -> int:
        """The number of steps that each environment instance takes in one call of the collector."""
        raise NotImplementedError

    @property
    def minibatch_rows(self) -> int:
        """The number of samples in a minibatch."""
        raise NotImplementedError

    @property
    def passes(self) -> float:
        """The mean number of times that each collected sample is trained on."""
        raise NotImplementedError
