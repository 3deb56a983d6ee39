import dataclasses

import numpy as np
import pytest
import torch

from fastrl import PPO, FastRLError
from fastrl._config.fields import parse_settings, plain_settings
from fastrl._config.files import format_config, read_config
from fastrl._config.ppo import PPOSettings
from fastrl._config.schedules import Linear
from fastrl._models.device_choice import default_threads
from fastrl._utils import resources

from support.internals import backend_of, settings_of
from support.toy_envs import Counter


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        ("total_timesteps", "1e6", 1_000_000),
        ("total_timesteps", 1e3, 1000),
        ("total_timesteps", "1_000", 1000),
        ("seed", str(2**63 - 1), 2**63 - 1),
        ("n_envs", np.int32(4), 4),
        ("learning_rate", "1e-4", 1e-4),
        ("learning_rate", "lin_3e-4", Linear(3e-4, 0)),
        ("clip_range", "LIN_0.2_0.1", Linear(0.2, 0.1)),
        ("target_kl", "None", None),
        ("activation", "ReLU", "relu"),
        ("normalize_obs", "True", True),
        ("net_arch", "[32, 16]", (32, 16)),
        ("net_arch", np.array([8]), (8,)),
        ("net_arch", [], ()),
        ("device", torch.device("cuda:1"), "cuda:1"),
        (
            "env_kwargs",
            "g=9.8 wind=True name=a b n=3",
            {"g": 9.8, "wind": True, "name": "a b", "n": 3},
        ),
        ("env_kwargs", '{"size": [1, 2]}', {"size": [1, 2]}),
    ],
)
def test_values_as_people_type_them(name, typed, expected):
    value = parse_settings({name: typed}, PPOSettings)[name]
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gamma", 1.01),
        ("gamma", float("nan")),
        ("gamma", "lin_0.9_1.1"),
        ("learning_rate", -1),
        ("learning_rate", float("inf")),
        ("learning_rate", "lin_"),
        ("learning_rate", "lin_1_2_3"),
        ("n_epochs", lambda progress: 1),
        ("clip_range", 0),
        ("n_steps", 0),
        ("n_steps", 2.5),
        ("n_envs", True),
        ("n_envs", None),
        ("n_envs", 10**400),
        ("seed", -1),
        ("threads", 0),
        ("net_arch", [64, 0]),
        ("net_arch", 64),
        ("net_arch", {"pi": [64]}),
        ("activation", "swish"),
        ("normalize_obs", "maybe"),
        ("normalize_obs", 2),
        ("device", "gpu"),
        ("env_kwargs", "gravity"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_values_out_of_range_are_named(name, value):
    with pytest.raises(FastRLError, match=f"^{name} must be"):
        PPO(Counter, **{name: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.9}, "unknown setting 'gama'; did you mean gamma"),
        ({"shared_trunk": True, "n_critic_updates": 3}, "turn shared_trunk off"),
        ({"shared_trunk": True, "critic_net_arch": [3]}, "turn shared_trunk off"),
        ({"env_workers": 9}, "more than n_envs"),
        ({"n_steps": 10**12}, r"1,000,000,000,000 steps .* would need [\d.]+ TiB"),
        ({"n_envs": 10**9, "n_steps": 1}, r"1,000,000,000 environments .* would need [\d.]+ TiB"),
        ({"net_arch": [10**6, 10**6]}, r"parameters \(net_arch\) would need [\d.]+ TiB"),
    ],
)
def test_settings_that_cannot_work(settings, message):
    with pytest.raises(FastRLError, match=message):
        PPO(Counter, **settings)


@pytest.mark.parametrize("steps", [0, -5, 1.5, float("nan"), None])
def test_a_bad_budget_is_refused_at_once(steps):
    with pytest.raises(FastRLError, match="total_timesteps must be"):
        PPO(Counter).iterate(steps)


def test_arguments_override_the_preset_which_overrides_the_defaults():
    settings = settings_of(PPO("Pendulum-v1", n_envs=3))
    assert settings.n_envs == 3 and settings.gamma != PPOSettings.gamma
    assert settings_of(PPO("Pendulum-v1", preset=False)) == PPOSettings(preset=False)


def test_settings_without_effect_log_a_warning(caplog):
    PPO(Counter, log_std_init=-1, n_steps=2)
    assert "log_std_init has no effect" in caplog.text and "batch_size 64 is more" in caplog.text


def test_all_settings_survive_a_config_file(tmp_path):
    settings = PPOSettings(
        learning_rate=Linear(1 / 3, 1e-7), critic_net_arch=(), env_kwargs={"a": None, "b": [1.5]}
    )
    (tmp_path / "config.toml").write_text(format_config(plain_settings(settings)))
    values = parse_settings(read_config(tmp_path / "config.toml"), PPOSettings)
    assert len(values) == len(dataclasses.fields(settings)) and PPOSettings(**values) == settings


def test_a_missing_gpu_is_a_warning_or_with_strict_an_error(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    backend = backend_of(PPO(Counter, device="cuda"))
    assert (backend.device.type, backend.net) == ("cpu", "native")
    (line,) = caplog.messages
    assert "no usable GPU (torch" in line and "using the CPU" in line
    with pytest.raises(FastRLError, match="no usable GPU"):
        PPO(Counter, device="cuda", strict=True)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (
            "0::/a/b",
            {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000", "a/memory.max": "4096"},
        ),
        (
            "2:cpu,cpuacct:/\n1:memory:/a",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_container_limits_are_respected(tmp_path, monkeypatch, groups, files):
    for name, content in {**files, "groups": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "groups")
    assert (default_threads(), resources.usable_memory()) == (1, 4096)


def test_affinity_is_respected(monkeypatch):
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda pid: {3}, raising=False)
    assert default_threads() == 1
