"""Config files that were written for the RL Zoo, for Isaac Lab, or for another library."""

import json
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import yaml

from fastrl import FastRLError
from fastrl._cli.train_flags import read_settings_file, split_settings
from fastrl._config.schedules import Linear

pytestmark = pytest.mark.usefixtures("scratch_folder")


def read(content, name="config.yml", **flags):
    """`content` is the file's text, or else data that is dumped as the Zoo dumps it."""
    Path(name).write_text(content if isinstance(content, str) else yaml.dump(content))
    given = split_settings(read_settings_file(Path(name), flags))
    return given.task | given.run | given.agent


def read_entry(algo, flags=None, **entry):
    return read({"Pendulum-v1": entry}, algo=algo, **flags or {})


def test_a_saved_entry_means_what_it_meant_in_the_file_that_it_came_from():
    entry = {
        "n_timesteps": 3e5,
        "policy": "MlpPolicy",
        "gamma": 0.98,
        "learning_rate": "lin_7e-4",
        "train_freq": (2, "episode"),
        "normalize": {"norm_obs": True, "norm_reward": False, "gamma": 0.98},
        "policy_kwargs": {"activation_fn": torch.nn.ELU, "net_arch": {"pi": [4], "qf": (5, 6)}},
    }
    saved = read(OrderedDict(entry), algo="td3")
    assert saved | {"env": "Pendulum-v1"} == read_entry("td3", **entry)
    assert saved == {
        "preset": False,
        "n_envs": 1,
        "noise_type": None,
        "total_timesteps": 300_000,
        "cnn": False,
        "gamma": 0.98,
        "learning_rate": Linear(7e-4, 0),
        "train_freq": (2, "episode"),
        "normalize_obs": True,
        "normalize_reward": False,
        "activation": "elu",
        "net_arch": (4,),
        "critic_net_arch": (5, 6),
    }


TAG = "!!python/object/apply:collections.OrderedDict"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{TAG} [[[gamma, 1], [gamma, 0]]]", "sets gamma twice"),
        (f"{TAG} [[[gamma]]]", r"\[key, value\] pairs"),
        (f"{TAG} [[[[gamma], 1]]]", "not valid YAML"),
        (f"{TAG} [3]", "not valid YAML"),
        (f"{TAG} {{gamma: 1}}", "not valid YAML"),
        (f"{TAG} [[]]", "holds no settings"),
        (f"{TAG} [[[seed, !!python/object/apply:os.mkdir [ran]]]]", "not valid YAML"),
        (OrderedDict(algo="ppo", log_folder="logs", trained_agent=""), "the config.yml beside it"),
    ],
)
def test_a_saved_file_that_holds_no_entry_is_refused(content, message):
    with pytest.raises(FastRLError, match=message):
        read(content)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("algo", "options"),
    [
        ("ppo", {"use_sde_at_warmup": True, "verbose": 1, "seed": None}),
        ("ppo", {"vec_env_wrapper": [], "callback": None, "frame_stack": None, "env_kwargs": None}),
        ("ppo", {"policy_kwargs": "None", "normalize": None, "rollout_buffer_kwargs": {}}),
        ("ppo", {"policy_kwargs": "dict(squash_output=False, optimizer_class=th.optim.Adam)"}),
        ("ppo", {"policy_kwargs": {"optimizer_kwargs": {"eps": 1e-5}, "net_arch": None}}),
        ("a2c", {"stats_window_size": 100, "tensorboard_log": None}),
        ("sac", {"replay_buffer_class": "ReplayBuffer", "optimize_memory_usage": True}),
        ("sac", {"replay_buffer_kwargs": "dict(handle_timeout_termination=True)"}),
        ("sac", {"policy_kwargs": {"use_expln": True, "share_features_extractor": True}}),
        ("ddpg", {"action_noise": None, "policy_kwargs": {"n_critics": 1}}),
    ],
)
def test_options_that_ask_for_nothing_change_nothing(algo, options):
    assert read_entry(algo, gamma=0.9, **options) == read_entry(algo, gamma=0.9)


@pytest.mark.parametrize(
    ("algo", "options", "message"),
    [
        ("td3", {"use_sde": True, "sde_sample_freq": 4}, "sde_sample_freq.*use_sde"),
        ("sac", {"use_sde": True, "policy_kwargs": {"full_std": False}}, "full_std"),
        ("ppo", {"vec_env_wrapper": "a.VecTranspose"}, "vec_env_wrapper's a.VecTranspose"),
        ("ppo", {"policy_kwargs": {"squash_output": True}}, "squash_output"),
        ("ppo", {"policy_kwargs": {"optimizer_kwargs": {"eps": 1e-8}}}, "optimizer_kwargs"),
        ("ppo", {"policy_kwargs": {"normalize_images": False}}, "normalize_images"),
        ("ppo", {"normalize": {"gamma": 0.5}}, "normalize's gamma"),
        ("ppo", {"n_minibatches": 4}, "as batch_size"),
        ("sac", {"replay_buffer_class": "MyBuffer"}, "replay_buffer_class"),
        ("ppo", {"replay_buffer_class": "HerReplayBuffer"}, "her"),
        ("sac", {"replay_buffer_kwargs": {"copy_info_dict": True}}, "copy_info_dict"),
        ("sac", {"replay_buffer_kwargs": {"handle_timeout_termination": False}}, "buffer_kwargs"),
        ("ddpg", {"policy_kwargs": {"n_critics": 2}}, "n_critics"),
    ],
)
def test_options_that_ask_for_something_are_refused(algo, options, message):
    with pytest.raises(FastRLError, match=f"unknown or unsupported: .*{message}"):
        read_entry(algo, **options)


ATARI = "stable_baselines3.common.atari_wrappers.AtariWrapper"
HER = "dict(goal_selection_strategy='episode', n_sampled_goal=2)"


@pytest.mark.parametrize(
    ("algo", "entry", "expected"),
    [
        ("ppo", {"policy_kwargs": "dict(activation_fn=nn.GELU)"}, {"activation": "gelu"}),
        (
            "td3",
            {"policy_kwargs": "dict(activation_fn=nn.LeakyReLU)"},
            {"activation": "leaky_relu"},
        ),
        ("qrdqn", {"policy_kwargs": "dict(n_quantiles=10)"}, {"n_quantiles": 10}),
        ("dqn", {"policy": "CnnPolicy"}, {"net_arch": (), "cnn": True}),
        ("tqc", {"policy": "CnnPolicy"}, {"net_arch": None, "cnn": True}),
        ("sac", {"replay_buffer_class": "HerReplayBuffer"}, {"her": "future"}),
        (
            "tqc",
            {"replay_buffer_kwargs": HER, "replay_buffer_class": "HerReplayBuffer"},
            {"her": "episode", "n_sampled_goal": 2},
        ),
        ("ppo", {"vec_env_wrapper": [{"a.VecFrameStack": {"n_stack": 3}}]}, {"frame_stack": 3}),
        ("ppo", {"env_wrapper": [ATARI]}, {"atari_preprocessing": True, "frame_stack": 1}),
        (
            "dqn",
            {"env_wrapper": [{ATARI: {"noop_max": 30}}], "frame_stack": 4},
            {"atari_preprocessing": True, "frame_stack": 4, "env_wrapper": ()},
        ),
        (
            "a2c",
            {
                "policy_kwargs": {
                    "optimizer_class": "RMSpropTFLike",
                    "optimizer_kwargs": {"eps": 0.25},
                }
            },
            {"use_rms_prop": True, "rms_prop_eps": 0.5},
        ),
    ],
)
def test_the_zoos_options_become_settings(algo, entry, expected):
    settings = read_entry(algo, **entry)
    assert {name: settings.get(name) for name in expected} == expected


def test_an_atari_wrapper_with_other_arguments_stays_and_reports_raw_scores():
    settings = read_entry("ppo", env_wrapper=[{ATARI: {"terminal_on_life_loss": False}}])
    assert settings["atari_preprocessing"] is False
    assert list(map(str, settings["env_wrapper"])) == [
        "gymnasium.wrappers.RecordEpisodeStatistics",
        f"{ATARI}(terminal_on_life_loss=False)",
    ]


def test_the_limit_of_normalised_observations_carries_over():
    assert read({"normalize": {"clip_obs": 5}})["clip_obs"] == 5
    assert read({"normalize_input": True, "clip_obs": 5})["clip_obs"] == 5


def test_normalize_value_is_about_rewards_only_in_isaac_labs_files():
    isaac_lab = read({"normalize_input": True, "normalize_value": True, "clip_obs": 10.0})
    assert isaac_lab == {"normalize_obs": True, "normalize_reward": True}
    assert read({"normalize_value": True}) == {"normalize_value": True}


@pytest.mark.parametrize("flags", [{}, {"env": "Pendulum-v1"}])
@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"seed": 1, "policy": {"activation": "elu"}, "algorithm": {"lam": 1}}, "file of rsl_rl"),
        ({"models": {"separate": False}, "agent": {"rollouts": 16}}, "file of skrl"),
        ({"behaviors": {"Ball": {"trainer_type": "ppo"}}}, "file of ML-Agents"),
        ({"params": {"gamma": 0.9}}, r"nested sections \(params\)"),
        ({"PPO": {"gamma": 0.9}}, r"nested sections \(ppo\)"),
        ({"env": {"id": "A-v0"}, "train": {"n_timesteps": 9}}, r"nested sections \(env, train\)"),
        ({"default": {"gamma": 0.9}, "model": {"n_steps": 8}}, "nested sections"),
        ({"Pendulum-v1": {"ppo": {"gamma": 0.9}}}, r"nested sections \(ppo\)"),
    ],
)
def test_other_nested_files_are_not_taken_for_the_zoos(table, message, flags):
    with pytest.raises(FastRLError, match=message):
        read(json.dumps(table), "config.json", **flags)


@pytest.mark.parametrize("env", ["Mine-v0", "CartPole", "tictactoe_v3", "package:Mine", "ns/mine"])
def test_a_files_only_entry_names_the_environment(env):
    assert read({env: {"gamma": 0.9}})["env"] == env


def test_an_entry_under_any_other_name_needs_the_env_flag():
    assert read({"mine": {"gamma": 0.9}}, env="mine")["gamma"] == 0.9
    assert read({"default": {"gamma": 0.9}}, env="mine")["gamma"] == 0.9
    with pytest.raises(FastRLError, match="pass --env"):
        read({"default": {"gamma": 0.9}})


def test_a_recurrent_entry_has_the_defaults_of_recurrent_ppo():
    settings = read_entry("ppo", policy="MlpLstmPolicy")
    assert (settings["n_steps"], settings["batch_size"], settings["rnn_size"]) == (128, 128, 256)
    assert read_entry("ppo", policy="MlpLstmPolicy", n_steps=32)["n_steps"] == 32
    assert read_entry("ppo", policy="MlpPolicy")["n_steps"] == 2048


def test_sac_leaves_out_log_std_init_as_the_zoo_does(caplog):
    assert "log_std_init" not in read_entry("sac", policy_kwargs="dict(log_std_init=-3)")
    assert "only with gSDE" in caplog.text
    assert read_entry("ppo", policy_kwargs="dict(log_std_init=-3)")["log_std_init"] == -3
    assert read({"log_std_init": -3}, algo="sac")["log_std_init"] == -3


@pytest.mark.parametrize(
    ("asked", "entry", "interval", "warns"),
    [
        (4, {}, 1, True),
        (100, {"gradient_steps": 8}, 8, True),
        (4, {"gradient_steps": 8}, 4, False),
        (2, {"gradient_steps": 3}, 2, True),
        (9, {"gradient_steps": -1, "train_freq": [2, "step"], "n_envs": 3}, 6, True),
        (4, {"gradient_steps": -1, "train_freq": [1, "episode"]}, 4, False),
    ],
)
def test_sac_updates_its_targets_as_often_as_in_the_zoo(asked, entry, interval, warns, caplog):
    settings = read_entry("sac", target_update_interval=asked, **entry)
    assert settings["target_update_interval"] == interval
    assert bool(caplog.messages) == warns


def test_target_update_interval_is_kept_outside_the_zoos_files():
    assert read({"target_update_interval": 4}, algo="sac")["target_update_interval"] == 4
