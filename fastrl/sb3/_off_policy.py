"""The off-policy classes. Their arguments are Stable-Baselines3's and sb3-contrib's, in order."""

from typing import Any

from fastrl.sb3._arguments import Options, Schedule
from fastrl.sb3._model import ModelT
from fastrl.sb3._off_policy_model import ContinuousModel, DiscreteModel


class DQN(DiscreteModel):
    """Stable-Baselines3's `DQN`, on `fastrl.DQN`."""

    _algo = "dqn"

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Schedule = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type | None = None,
        replay_buffer_kwargs: Options = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Options = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self._setup(locals())

    def learn(
        self: ModelT,
        total_timesteps: float,
        callback: Any = None,
        log_interval: int | None = 4,
        tb_log_name: str = "DQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> ModelT:
        """Trains for that many steps, and returns the model. `log_interval` counts episodes."""
        return self._learn(locals())


class QRDQN(DiscreteModel):
    """sb3-contrib's `QRDQN`, on `fastrl.QRDQN`."""

    _algo = "qrdqn"

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Schedule = 5e-5,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type | None = None,
        replay_buffer_kwargs: Options = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.005,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.01,
        max_grad_norm: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Options = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self._setup(locals())

    def learn(
        self: ModelT,
        total_timesteps: float,
        callback: Any = None,
        log_interval: int | None = 4,
        tb_log_name: str = "QRDQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> ModelT:
        """Trains for that many steps, and returns the model. `log_interval` counts episodes."""
        return self._learn(locals())


class DDPG(ContinuousModel):
    """Stable-Baselines3's `DDPG`, on `fastrl.DDPG`."""

    _algo = "ddpg"

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Schedule = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: Any = None,
        replay_buffer_class: type | None = None,
        replay_buffer_kwargs: Options = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        tensorboard_log: str | None = None,
        policy_kwargs: Options = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self._setup(locals())

    def learn(
        self: ModelT,
        total_timesteps: float,
        callback: Any = None,
        log_interval: int | None = 4,
        tb_log_name: str = "DDPG",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> ModelT:
        """Trains for that many steps, and returns the model. `log_interval` counts episodes."""
        return self._learn(locals())


class TD3(ContinuousModel):
    """Stable-Baselines3's `TD3`, on `fastrl.TD3`."""

    _algo = "td3"

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Schedule = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: Any = None,
        replay_buffer_class: type | None = None,
        replay_buffer_kwargs: Options = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        policy_delay: int = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Options = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self._setup(locals())

    def learn(
        self: ModelT,
        total_timesteps: float,
        callback: Any = None,
        log_interval: int | None = 4,
        tb_log_name: str = "TD3",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> ModelT:
        """Trains for that many steps, and returns the model. `log_interval` counts episodes."""
        return self._learn(locals())


class SAC(ContinuousModel):
    """Stable-Baselines3's `SAC`, on `fastrl.SAC`."""

    _algo = "sac"

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Schedule = 3e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: Any = None,
        replay_buffer_class: type | None = None,
        replay_buffer_kwargs: Options = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Options = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self._setup(locals())

    def learn(
        self: ModelT,
        total_timesteps: float,
        callback: Any = None,
        log_interval: int | None = 4,
        tb_log_name: str = "SAC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> ModelT:
        """Trains for that many steps, and returns the model. `log_interval` counts episodes."""
        return self._learn(locals())


class TQC(ContinuousModel):
    """sb3-contrib's `TQC`, on `fastrl.TQC`."""

    _algo = "tqc"

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Schedule = 3e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: Any = None,
        replay_buffer_class: type | None = None,
        replay_buffer_kwargs: Options = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        top_quantiles_to_drop_per_net: int = 2,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Options = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self._setup(locals())

    def learn(
        self: ModelT,
        total_timesteps: float,
        callback: Any = None,
        log_interval: int | None = 4,
        tb_log_name: str = "TQC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> ModelT:
        """Trains for that many steps, and returns the model. `log_interval` counts episodes."""
        return self._learn(locals())
