"""The on-policy classes. Their arguments are Stable-Baselines3's and sb3-contrib's, in order."""

from typing import Any

from fastrl._utils.errors import FastRLError
from fastrl.sb3._arguments import Options, Schedule
from fastrl.sb3._bridge import Bridge
from fastrl.sb3._learning import OnPolicyLearning
from fastrl.sb3._model import Model, ModelT


class OnPolicyModel(Model):
    _learning_class = OnPolicyLearning


class PPO(OnPolicyModel):
    """Stable-Baselines3's `PPO`, on `fastrl.PPO`."""

    _algo = "ppo"

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: Schedule = 0.2,
        clip_range_vf: Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type | None = None,
        rollout_buffer_kwargs: Options = None,
        target_kl: float | None = None,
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
        log_interval: int | None = 1,
        tb_log_name: str = "PPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> ModelT:
        """Trains for that many steps, in whole rollouts, and returns the model."""
        return self._learn(locals())


class A2C(OnPolicyModel):
    """Stable-Baselines3's `A2C`, on `fastrl.A2C`."""

    _algo = "a2c"

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Schedule = 7e-4,
        n_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-05,
        use_rms_prop: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type | None = None,
        rollout_buffer_kwargs: Options = None,
        normalize_advantage: bool = False,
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
        log_interval: int | None = 100,
        tb_log_name: str = "A2C",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> ModelT:
        """Trains for that many steps, in whole rollouts, and returns the model."""
        return self._learn(locals())


class TRPO(OnPolicyModel):
    """sb3-contrib's `TRPO`, on `fastrl.TRPO`."""

    _algo = "trpo"

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Schedule = 1e-3,
        n_steps: int = 2048,
        batch_size: int = 128,
        gamma: float = 0.99,
        cg_max_steps: int = 15,
        cg_damping: float = 0.1,
        line_search_shrinking_factor: float = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int = 10,
        gae_lambda: float = 0.95,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type | None = None,
        rollout_buffer_kwargs: Options = None,
        normalize_advantage: bool = True,
        target_kl: float | None = 0.01,
        sub_sampling_factor: int = 1,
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
        log_interval: int | None = 1,
        tb_log_name: str = "TRPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> ModelT:
        """Trains for that many steps, in whole rollouts, and returns the model."""
        return self._learn(locals())


class RecurrentPPO(OnPolicyModel):
    """sb3-contrib's `RecurrentPPO`, on `fastrl.PPO` with an LSTM."""

    _algo = "ppo"
    _is_recurrent = True

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Schedule = 3e-4,
        n_steps: int = 128,
        batch_size: int = 128,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: Schedule = 0.2,
        clip_range_vf: Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        target_kl: float | None = None,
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
        log_interval: int | None = 1,
        tb_log_name: str = "RecurrentPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> ModelT:
        """Trains for that many steps, in whole rollouts, and returns the model."""
        return self._learn(locals())


class MaskablePPO(OnPolicyModel):
    """sb3-contrib's `MaskablePPO`, on `fastrl.PPO` with action masks."""

    _algo = "ppo"
    _is_maskable = True
    _uses_masks = True

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: Schedule = 0.2,
        clip_range_vf: Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rollout_buffer_class: type | None = None,
        rollout_buffer_kwargs: Options = None,
        target_kl: float | None = None,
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
        log_interval: int | None = 1,
        tb_log_name: str = "MaskablePPO",
        reset_num_timesteps: bool = True,
        use_masking: bool = True,
        progress_bar: bool = False,
    ) -> ModelT:
        """Trains for that many steps, in whole rollouts, and returns the model."""
        vars(self)["_uses_masks"] = bool(use_masking)
        return self._learn(locals())

    def _why_stepped(self) -> str | None:
        # Only a bridge can leave an environment's masks out, or say that it has none.
        if not (self._uses_masks and self._internals.policy.task_spec.masks):
            return "its action masks are not used"
        return None

    def _configure(self, bridge: Bridge) -> None:
        has_masks = self._internals.policy.task_spec.masks
        if self._uses_masks and not (has_masks and bridge.vec_env.has_attr("action_masks")):
            raise FastRLError(
                "MaskablePPO needs an environment with an action_masks() method, such as one in"
                " sb3-contrib's ActionMasker, unless learn gets use_masking=False"
            )
        bridge.uses_masks = self._uses_masks

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Returns `(action, state)`, where the action is one that `action_masks` allow."""
        return self._predict(observation, state, episode_start, deterministic, action_masks)
