"""Says what to write instead of a name that is not a setting, such as another library's name."""

from collections.abc import Callable, Collection

from fastrl._utils.errors import suggest

# For each of fastrl's settings, the names that other libraries and papers have for it. Where a name
# is listed twice, the hint gives the first setting that the caller accepts.
_OTHER_NAMES = {
    "algo": ("algorithm", "alg"),
    "env": ("env_id", "env_name", "environment", "gym_id", "task"),
    "config": ("conf", "conf_file", "config_file", "cfg"),
    "total_timesteps": (
        *("timesteps", "n_timesteps", "num_timesteps", "max_timesteps", "steps", "total_steps"),
        *("max_steps", "total_frames", "train_for_env_steps"),
    ),
    "total_episodes": ("episodes", "n_episodes", "num_episodes", "max_episodes"),
    "episodes": ("n_episodes", "num_episodes", "n_eval_episodes", "eval_episodes"),
    "seed": ("random_seed", "random_state"),
    "device": ("cuda", "gpu", "use_gpu", "use_cuda"),
    "threads": ("num_threads", "n_threads"),
    "n_envs": ("num_envs", "num_env", "nenvs", "num_actors", "num_processes"),
    "env_workers": ("num_workers", "n_workers", "vec_env", "vec_env_cls"),
    "env_kwargs": ("env_config", "env_args"),
    "env_wrapper": ("wrapper", "wrappers", "env_wrappers", "wrapper_class"),
    "max_episode_steps": ("time_limit", "max_ep_len", "max_episode_length"),
    "frame_stack": ("n_stack", "num_stack", "stack_size"),
    "learning_rate": ("lr", "actor_lr", "policy_lr", "pi_lr", "actor_learning_rate"),
    "critic_learning_rate": ("critic_lr", "vf_lr", "q_lr", "value_lr"),
    "gamma": ("discount", "discount_factor", "discounting"),
    "gae_lambda": ("lam", "lambda", "lambda_", "lmbda", "gae"),
    "n_steps": (
        *("num_steps", "horizon", "horizon_length", "num_steps_per_env", "rollout_length"),
        *("rollout_steps", "rollout_fragment_length", "unroll_length"),
    ),
    "batch_size": ("minibatch_size", "mini_batch_size", "sgd_minibatch_size"),
    "n_epochs": (
        *("epochs", "num_epochs", "update_epochs", "mini_epochs", "noptepochs", "ppo_epochs"),
        *("num_learning_epochs", "learning_epochs", "num_sgd_iter"),
    ),
    "clip_range": ("clip", "clip_coef", "clip_param", "clip_ratio", "clip_eps", "e_clip"),
    "clip_range_vf": ("vf_clip_param", "value_clip"),
    "ent_coef": ("entropy_coef", "entropy_coeff", "entropy_cost", "alpha"),
    "vf_coef": ("value_coef", "value_loss_coef", "vf_loss_coeff", "critic_coef"),
    "max_grad_norm": ("grad_norm", "grad_clip", "clip_grad_norm", "grad_norm_clip"),
    "target_kl": ("max_kl",),
    "desired_kl": ("kl_threshold",),
    "net_arch": ("hidden_sizes", "hidden_size", "hidden_dims", "layers", "units", "fcnet_hiddens"),
    "activation": ("activation_fn", "fcnet_activation", "nonlinearity"),
    "rnn": ("lstm", "use_lstm", "recurrent"),
    "rnn_size": ("lstm_hidden_size", "lstm_cell_size"),
    "normalize_obs": ("norm_obs", "normalize_input", "normalize_observations"),
    "normalize_reward": ("norm_reward",),
    "normalize_advantage": ("norm_adv",),
    "reward_clip": ("clip_reward",),
    "reward_scale": ("reward_scaling",),
    "buffer_size": ("replay_size", "replay_buffer_size", "memory_size"),
    "learning_starts": ("start_steps", "warmup_steps", "update_after"),
    "train_freq": ("train_frequency", "update_every"),
    "policy_delay": ("policy_frequency",),
    "target_update_interval": ("target_network_frequency",),
    "her": ("goal_selection_strategy",),
    "noise_type": ("action_noise",),
    "noise_std": ("exploration_noise", "act_noise"),
    "run_dir": ("log_dir", "logdir", "log_folder", "output_dir", "save_path"),
    "init_from": ("trained_agent", "pretrained"),
    "tensorboard": ("tensorboard_log", "tb_log_name"),
    "quiet": ("verbose", "progress_bar"),
    "eval_episodes": ("n_eval_episodes",),
    "eval_freq": ("eval_interval", "eval_every"),
    "save_freq": ("save_interval", "checkpoint_freq"),
    "stop_at_return": ("reward_threshold",),
}
# In Python, these belong to `fastrl.train` and not to the agent.
_OF_A_RUN = (
    *("run_dir", "init_from", "tensorboard", "quiet", "eval_episodes", "eval_freq", "save_freq"),
    "stop_at_return",
)
# Names that no single setting replaces. Each `{}` is filled with one of the settings that follow.
_ADVICE = {
    "policy_kwargs": (
        "its options are settings of their own, such as {} and {}",
        ("net_arch", "activation"),
    ),
    "policy": ("the policy follows from the spaces, and {} gives its layers", ("net_arch",)),
    "normalize": ("did you mean {} or {}?", ("normalize_obs", "normalize_reward")),
    "anneal_lr": ("give {} a schedule, such as lin_3e-4", ("learning_rate",)),
    "lr_schedule": ("give {} a schedule, such as lin_3e-4", ("learning_rate",)),
    **dict.fromkeys(
        ("n_minibatches", "nminibatches", "num_minibatches", "num_mini_batches"),
        ("give the size of a minibatch instead, as {}", ("batch_size",)),
    ),
    "polyak": ("give 1 - polyak as {}", ("tau",)),
    "features_extractor_class": ("in Python, pass a module as encoder=", ()),
    "features_extractor_kwargs": ("in Python, pass a module as encoder=", ()),
    "vec_env_wrapper": ("wrap each environment instance with {} instead", ("env_wrapper",)),
    "callback": ("in Python, pass callbacks to learn or to fastrl.train", ()),
}
_MISSING_FEATURES = {
    "such option for gSDE, and keeps Stable-Baselines3's default": (
        *("full_std", "squash_output", "clip_mean"),
    ),
    "infos in its replay buffer, so compute_reward gets empty ones": ("copy_info_dict",),
    "way to treat a time limit as a termination": ("handle_timeout_termination",),
    "classes of buffer, apart from the settings her and prioritized_replay": (
        *("replay_buffer_class", "replay_buffer_kwargs"),
        *("rollout_buffer_class", "rollout_buffer_kwargs"),
    ),
    "choice of optimiser class or options": ("optimizer", "optimizer_class", "optimizer_kwargs"),
    "need of it, and always stores each observation once": ("optimize_memory_usage",),
    "choice of window, and averages the last 100 episodes": ("stats_window_size",),
    "stacked or shared LSTM layers": ("n_lstm_layers", "shared_lstm"),
    "logging to Weights & Biases": ("track", "wandb", "wandb_project_name", "wandb_entity"),
}
SB3_ARGUMENTS = (
    *("policy_kwargs", "verbose", "tensorboard_log", "stats_window_size", "_init_setup_model"),
    *("action_noise", "replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"),
    *("rollout_buffer_class", "rollout_buffer_kwargs"),
    *("log_interval", "tb_log_name", "reset_num_timesteps", "use_masking"),
)
"""The arguments of Stable-Baselines3's constructors and of its `learn` that an agent lacks."""
USE_SB3_CLASSES = (
    "To run a script that was written for Stable-Baselines3, import its class from fastrl.sb3"
)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def missing_feature_hint(name: str) -> str:
    for feature, names in _MISSING_FEATURES.items():
        if name in names:
            return f"; fastrl has no {feature}"
    return ""


def hint_for(name: str, known: Collection[str], spell: Callable[[str], str] = str) -> str:
    """Returns a clause that ends a message about the unknown `name`, or an empty string.

    `known` has the settings that the caller accepts, and `spell` writes one as the user would.
    """
    name = name.lower().replace("-", "_")
    meant = [setting for setting, others in _OTHER_NAMES.items() if name in others]
    for setting in meant:
        if setting in known:
            return f"; did you mean {spell(setting)}?"
    if hint := missing_feature_hint(name):
        return hint
    # Advice on training would mislead the user of a command such as `fastrl plot`.
    if "learning_rate" in known:
        if name in _ADVICE:
            sentence, settings = _ADVICE[name]
            if all(setting in known for setting in settings):
                return "; " + sentence.format(*map(spell, settings))
        for setting in [name, *meant]:
            if setting in _OF_A_RUN and setting not in known:
                return f"; pass {setting} to fastrl.train, and not to the agent"
    if meant:  # The name is spelt correctly, and stands for a setting that does not apply here.
        return ""
    return suggest(spell(name), map(spell, known))
