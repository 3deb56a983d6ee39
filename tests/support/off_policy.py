"""Small agents of every off-policy algorithm."""

import fastrl

from support.internals import replay_sampler_of, snapshot_of

SMALL = {
    "preset": False,
    "n_envs": 2,
    "net_arch": [8],
    "max_episode_steps": 9,
    "learning_starts": 12,
    "report_steps": 20,
    "buffer_size": 50,
    "learning_rate": 3e-3,
}
# Epsilon is constant, since its schedule would span each call of `learn`.
_DQN = {"batch_size": 16, "train_freq": 1, "target_update_interval": 8}
_DQN |= {"exploration_initial_eps": 0.3, "exploration_final_eps": 0.3}
MEMBERS = {
    "ddpg": (fastrl.DDPG, "Pendulum-v1", {"batch_size": 16, "noise_type": "ornstein-uhlenbeck"}),
    "td3": (fastrl.TD3, "Pendulum-v1", {"batch_size": 16}),
    "sac": (fastrl.SAC, "Pendulum-v1", {"batch_size": 16}),
    "tqc": (fastrl.TQC, "Pendulum-v1", {"batch_size": 16, "n_quantiles": 5}),
    "dqn": (fastrl.DQN, "CartPole-v1", _DQN),
    "qrdqn": (
        fastrl.QRDQN,
        "CartPole-v1",
        {**_DQN, "n_quantiles": 5, "double_q": True, "dueling": True},
    ),
    "acer": (fastrl.ACER, "CartPole-v1", {"n_steps": 5}),
}
CONTINUOUS = ("ddpg", "td3", "sac", "tqc")
DISCRETE = ("dqn", "qrdqn", "acer")


def make(member, env=None, **settings):
    kind, own_env, own = MEMBERS[member]
    return kind(own_env if env is None else env, **{**SMALL, **own, **settings})


def replay_of(agent):
    return replay_sampler_of(agent).state_dict().per_rank


def whole_state(agent):
    return snapshot_of(agent).tensors | replay_of(agent)
