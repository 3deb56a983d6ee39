"""For each setting that `update_settings` takes, a small agent on which a change of it shows."""

from support import off_policy, on_policy

_BOX = {"env": "Pendulum-v1"}
_CRITIC = {"critic_learning_rate": 1e-3, "critic_max_grad_norm": 9.0}
_FEW_STEPS = {"train_freq": 2, "batch_size": 4}

CHANGES = [
    (
        "ppo",
        {},
        {"learning_rate": "lin_0.01", "weight_decay": 0.1, "gamma": 0.8, "gae_lambda": 0.5}
        | {"ent_coef": 0.1, "vf_coef": 0.1, "clip_range": 1e-3, "clip_range_vf": 1e-3}
        | {"normalize_advantage": False, "batch_size": 20, "n_epochs": 3, "max_grad_norm": 0.01}
        | {"value_target": "reward_to_go", "recompute_advantage": True},
    ),
    ("ppo", {"env": "MountainCarContinuous-v0", "learning_rate": 3.0}, {"bounds_loss_coef": 1.0}),
    ("ppo", _BOX, {"target_kl": 1e-7, "desired_kl": 1e-5}),
    ("ppo", {"desired_kl": 1e-5}, {"learning_rate": 1e-2, "adapt_every": "epoch"}),
    ("ppo", {"desired_kl": 1e-5}, {"desired_kl": None}),
    ("ppo", {"rnn": "gru", "rnn_size": 4}, {"sequence_length": 3}),
    (
        "ppo",
        _CRITIC,
        {"critic_learning_rate": 0.1, "critic_max_grad_norm": 0.01}
        | {"critic_batch_size": 20, "n_critic_updates": 1},
    ),
    (
        "kl_penalty",
        {"kl_penalty_target": 1e-7, "kl_penalty_hinge": 1e4},
        {"kl_penalty_target": 1.0, "kl_penalty_hinge": 0.0, "kl_penalty_init": 1.1},
    ),
    ("kl_penalty", {"kl_penalty_target": 1e-7}, {"kl_penalty_max": 1.2}),
    ("kl_penalty", {"kl_penalty_target": 1.0}, {"kl_penalty_min": 0.9}),
    ("ewma", {"clip_range": 1e-3}, {"ewma_decay": 0.1}),
    (
        "ppg",
        {},
        {"n_aux_epochs": 1, "aux_batch_size": 20, "aux_learning_rate": 0.1, "clone_coef": 9.0},
    ),
    ("a2c", {}, {"rms_prop_eps": 0.1, "learning_rate": 0.1}),
    (
        "trpo",
        {},
        {"target_kl": 0.1, "cg_max_steps": 1, "cg_damping": 1.0, "sub_sampling_factor": 2},
    ),
    (
        "trpo",
        _BOX | {"target_kl": 3.0, "cg_damping": 1e-3},
        {"line_search_shrinking_factor": 0.3, "line_search_max_iter": 1},
    ),
    (
        "sac",
        _FEW_STEPS,
        {"learning_rate": 0.01, "critic_learning_rate": 0.1, "ent_coef_learning_rate": 0.1}
        | {"gamma": 0.5, "tau": 0.5, "batch_size": 7, "n_steps": 3, "gradient_steps": 2}
        | {"target_entropy": 5.0, "target_update_interval": 3, "learning_starts": 48}
        | {"max_grad_norm": 0.01},
    ),
    ("tqc", _FEW_STEPS, {"top_quantiles_to_drop_per_net": 4, "ent_coef": 0.01}),
    (
        "td3",
        _FEW_STEPS,
        {"policy_delay": 3, "target_policy_noise": 0.9, "target_noise_clip": 0.01}
        | {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.5},
    ),
    ("ddpg", _FEW_STEPS, {"noise_theta": 9.0, "noise_dt": 0.1}),
    (
        "dqn",
        _FEW_STEPS | {"prioritized_replay": True, "exploration_fraction": 0.9},
        {"exploration_initial_eps": 1.0, "exploration_final_eps": 1.0}
        | {"prioritized_replay_beta": 0.1, "target_update_interval": 20},
    ),
    ("dqn", _FEW_STEPS | {"exploration_initial_eps": 1.0}, {"exploration_fraction": 9.0}),
    (
        "qrdqn",
        _FEW_STEPS | {"learning_rate": 0.1, "tau": 0.01},
        {"double_q": False, "batch_size": 5},
    ),
    (
        "acer",
        {"trust_region": 0.0, "replay_ratio": 1.0, "reward_shift": -2.0},
        {"replay_ratio": 3.0, "importance_clip": 0.1, "trust_region": 1.0}
        | {"average_decay": 0.1, "batch_size": 3, "vf_coef": 2.0},
    ),
]


def make(member, **settings):
    return (on_policy if member in on_policy.MEMBERS else off_policy).make(member, **settings)


def train(agent):
    """Two updates, or two logging intervals."""
    return agent.learn(40 if "buffer_size" in agent.settings else 2 * on_policy.ROWS)
