"""rl_games' YAML files."""

from pathlib import Path

import pytest
import yaml

import fastrl
from fastrl import FastRLError
from fastrl._cli.train_flags import read_settings_file, split_settings
from fastrl._config.files import read_config
from fastrl._config.registry import ALGORITHM_SETTINGS
from fastrl._config.schedules import Linear

from support.commands import read_rows, train

pytestmark = pytest.mark.usefixtures("scratch_folder")
PPO = """
params:
  seed: 3
  algo: {name: a2c_continuous}
  model: {name: continuous_a2c_logstd}
  network:
    name: actor_critic
    separate: False
    space:
      continuous:
        mu_activation: None
        mu_init: {name: default}
        sigma_init: {name: const_initializer, val: -0.5}
        fixed_sigma: True
    mlp: {units: [8, 4], activation: swish, initializer: {name: default}, d2rl: False}
  config:
    name: swing
    env_name: openai_gym
    env_config: {name: Pendulum-v1, g: 5, seed: 1}
    reward_shaper: {scale_value: 0.1, min_val: -2, max_val: 2}
    normalize_input: True
    normalize_value: True
    gamma: 0.9
    tau: 0.8
    learning_rate: 5e-4
    lr_schedule: adaptive
    kl_threshold: 0.02
    schedule_type: standard
    grad_norm: 1.5
    truncate_grads: True
    e_clip: 0.3
    clip_value: True
    critic_coef: 4
    entropy_coef: 0.01
    bounds_loss_coef: 0.001
    num_actors: 2
    horizon_length: 16
    minibatch_size: 8
    mini_epochs: 3
    max_epochs: 5
    save_frequency: 2
    score_to_win: 100
    player: {render: True}
"""
SAC = """
params:
  algo: {name: sac}
  network:
    name: soft_actor_critic
    space: {continuous: }
    mlp: {units: [8], activation: relu}
    log_std_bounds: [-5, 2]
  config:
    env_name: Pendulum-v1
    num_actors: 2
    num_steps_per_episode: 4
    num_updates_per_step: 3
    num_warmup_steps: 2
    max_epochs: 10
    max_frames: 64
    init_alpha: 0.5
    learnable_temperature: True
    alpha_lr: 0.005
    actor_lr: 1e-4
    critic_lr: 2e-4
    critic_tau: 0.02
    batch_size: 16
    replay_buffer_size: 500
"""


def read(content, changes=(), **flags):
    """`changes` maps dotted paths under `params` to their new values."""
    table = yaml.safe_load(content)
    for path, value in dict(changes).items():
        *parents, key = path.split(".")
        section = table["params"]
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = value
    Path("games.yaml").write_text(yaml.dump(table))
    given = split_settings(read_settings_file(Path("games.yaml"), flags))
    ALGORITHM_SETTINGS[given.task["algo"]](**given.agent)  # The settings must go together.
    return given.task | given.run | given.agent


def test_a_ppo_file_means_what_it_means_in_rl_games(caplog):
    assert read(PPO) == {
        "algo": "ppo",
        "env": "Pendulum-v1",
        "env_kwargs": {"g": 5},
        "preset": False,
        "seed": 3,
        "net_arch": (8, 4),
        "activation": "silu",
        "ortho_init": False,
        "shared_trunk": True,
        "log_std_init": -0.5,
        "reward_scale": 0.1,
        "reward_clip": 2,
        "gamma": 0.9,
        "normalize_obs": True,
        "normalize_value": True,
        "gae_lambda": 0.8,
        "learning_rate": 5e-4,
        "desired_kl": 0.02,
        "adapt_every": "epoch",
        "max_grad_norm": 1.5,
        "clip_range": 0.3,
        "clip_range_vf": 0.3,
        "vf_coef": 2,
        "ent_coef": 0.01,
        "bounds_loss_coef": 0.001,
        "n_envs": 2,
        "n_steps": 16,
        "batch_size": 8,
        "n_epochs": 3,
        "total_timesteps": 160,
        "save_freq": 64,
        "stop_at_return": 100,
    }
    assert not caplog.messages


def test_a_sac_file_means_what_it_means_in_rl_games(caplog):
    assert read(SAC) == {
        "algo": "sac",
        "env": "Pendulum-v1",
        "preset": False,
        "n_envs": 2,
        "net_arch": (8,),
        "activation": "relu",
        "ortho_init": False,
        "gradient_steps": 3,
        "learning_starts": 16,
        "total_timesteps": 64,
        "ent_coef": "auto_0.5",
        "ent_coef_learning_rate": 0.005,
        "learning_rate": 1e-4,
        "critic_learning_rate": 2e-4,
        "tau": 0.02,
        "batch_size": 16,
        "buffer_size": 500,
    }
    assert "log_std_bounds" in caplog.text
    with pytest.raises(FastRLError, match=r"log_std_bounds.*strict"):
        read(SAC, strict=True)
    assert read(SAC, {"config.learnable_temperature": False})["ent_coef"] == 0.5


CENTRAL = {
    "minibatch_size": 4,
    "mini_epochs": 2,
    "learning_rate": 1e-3,
    "normalize_input": False,
    "truncate_grads": True,
    "grad_norm": 2,
    "network": {"mlp": {"units": [6]}},
}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"config.truncate_grads": False}, {"max_grad_norm": None}),
        ({"config.lr_schedule": "None"}, {"learning_rate": 5e-4, "desired_kl": None}),
        (
            {"config.lr_schedule": "linear", "config.schedule_entropy": True},
            {"learning_rate": Linear(5e-4, 1e-6), "ent_coef": Linear(0.01, 1e-4)},
        ),
        ({"config.minibatch_size": None, "config.minibatch_size_per_env": 3}, {"batch_size": 6}),
        (
            {"config.env_name": "envpool", "config.env_config": {"env_name": "Ant-v4"}},
            {"env": "Ant-v4", "env_backend": "envpool"},
        ),
        (
            {"network.separate": True, "network.rnn": {"name": "gru", "units": 5, "before_mlp": 1}},
            {"rnn": "gru", "rnn_size": 5, "sequence_length": 4, "shared_trunk": False},
        ),
        (
            {"config.central_value_config": CENTRAL},
            {"central_critic": True, "actor_value_head": True, "critic_net_arch": (6,)}
            | {"critic_batch_size": 4, "n_critic_updates": 2, "critic_learning_rate": 1e-3}
            | {"critic_max_grad_norm": 2, "normalize_state": False, "clip_range_vf": None},
        ),
    ],
)
def test_other_choices(changes, expected):
    settings = read(PPO, changes)
    assert {name: settings.get(name) for name in expected} == expected


def test_epochs_are_counted_with_the_flags_sizes():
    assert read(PPO, {"config.num_actors": -1}, n_envs="10")["total_timesteps"] == 800
    with pytest.raises(FastRLError, match="pass --n-envs"):
        read(PPO, {"config.num_actors": -1})


def test_one_error_names_every_key_that_is_not_honoured():
    changes = {
        "config.use_smooth_clamp": True,
        "config.value_bootstrap": False,
        "config.gama": 1,
        "config.bound_loss_type": "regularisation",
        "network.mlp.activation": "selu",
        "network.cnn": {"type": "conv2d"},
        "config.reward_shaper.min_val": 0,
        "network.rnn.layers": 2,
        "load_checkpoint": True,
        "env.clip_observations": 5,
    }
    with pytest.raises(FastRLError) as caught:
        read(PPO, changes)
    assert all(f"params.{path}" in str(caught.value) for path in changes)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"config.tau": "${..lambda}"}, {}, "params.config.tau must be"),
        ({"network.mlp": [8]}, {}, "params.network.mlp must be a table"),
        ({"algo.name": "dqn"}, {}, "params.algo.name must be"),
        ({"config.env_name": "rlgpu"}, {}, "pass --env"),
        ({}, {"algo": "sac"}, "file for ppo"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(changes, flags, message):
    with pytest.raises(FastRLError, match=message):
        read(PPO, changes, **flags)


@pytest.mark.parametrize(("content", "timesteps"), [(PPO, 160), (SAC, 64)], ids=["ppo", "sac"])
def test_it_trains_from_the_file_alone(content, timesteps):
    Path("games.yaml").write_text(content)
    assert train("--config games.yaml --eval-episodes 0 --run-dir run") == 0
    assert read_rows("run")[-1]["timesteps"] == timesteps
    assert read_config(Path("run/config.toml"))["env"] == "Pendulum-v1"


def test_the_temperature_learns_at_its_own_rate():
    settings = {"preset": False, "net_arch": [4], "learning_starts": 8, "batch_size": 4}
    still = fastrl.SAC("Pendulum-v1", ent_coef_learning_rate=0, **settings)
    assert list(still.iterate(16))[-1]["ent_coef"] == 1
    assert list(fastrl.SAC("Pendulum-v1", **settings).iterate(16))[-1]["ent_coef"] < 1
