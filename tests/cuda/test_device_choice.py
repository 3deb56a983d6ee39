"""What `auto` takes beside a GPU, and which preset a GPU gets."""

import json
from pathlib import Path

import pytest

import fastrl
from fastrl._config.ppo import PPOSettings
from fastrl._config.preset_tables import GPU_PRESETS, PRESETS
from fastrl._config.presets import find_preset
from fastrl._models import device_choice
from fastrl._training.preset_choice import choose_preset

from support.commands import fastrl_command
from support.cuda_emulator import CPU, standing_in
from support.internals import settings_of
from support.networks import backend_for
from support.toy_envs import same_tensors

LANDER = "LunarLander-v3"


@pytest.fixture
def a_gpu_is_there(monkeypatch):
    monkeypatch.setattr(device_choice, "why_no_gpu", lambda index=0: None)
    monkeypatch.setattr("fastrl._models.backend.gpu_of", lambda device: None)


@pytest.mark.parametrize(
    ("settings", "workload", "device", "reason"),
    [
        ({}, {}, "cpu", "small network on few environments"),
        ({"n_envs": 16384, "batch_size": 64}, {}, "cpu", "small network"),
        ({"n_envs": 16384, "batch_size": 65536}, {}, "cuda", "faster than the CPU"),
        ({"net_arch": (1024, 1024), "batch_size": 512}, {}, "cuda", "faster than the CPU"),
        ({}, {"custom_modules": ("actor",), "custom_weights": None}, "cuda", "torch"),
        ({}, {"custom_modules": ("actor",), "custom_weights": 5000}, "cpu", "small network"),
        ({}, {"custom_modules": ("actor",), "custom_weights": 10**7}, "cuda", "faster than"),
        ({"rnn": "lstm"}, {}, "cpu", "small network"),
        ({}, {"envs_gpu": "cuda:1"}, "cuda:1", "environments are there"),
    ],
)
def test_which_device_auto_picks_when_there_is_a_gpu(
    a_gpu_is_there, settings, workload, device, reason
):
    chosen = backend_for(PPOSettings(threads=8, **settings), **workload)
    assert str(chosen.device) == device and reason in chosen.device_reason


@pytest.mark.parametrize(
    ("given", "batch"), [({}, 256), ({"n_envs": 4}, 256), ({"n_envs": 16384}, 131_072)]
)
def test_a_presets_minibatch_grows_with_the_environments_on_a_gpu(given, batch):
    assert find_preset("ppo", "CartPole-v1", given, on_gpu=True).settings["batch_size"] == batch


@pytest.mark.parametrize(
    ("algo", "given", "is_for_gpu"),
    [
        ("ppo", {}, True),
        ("a2c", {"device": "cuda:1"}, True),
        ("ppo", {"net_arch": (256, 256), "total_timesteps": 10**8}, True),
        ("ppo", {"device": "auto"}, False),
        ("ppo", {"n_envs": 16}, False),
        ("ppo", {"total_timesteps": 500_000}, False),
        ("ppo", {"env_backend": "gymnasium"}, False),
        ("ppo", {"frame_stack": 2}, False),
        ("ppo", {"variant": "ewma"}, False),
        ("trpo", {}, False),
    ],
)
def test_the_gpu_preset_is_taken_where_it_pays_and_can_learn(
    a_gpu_is_there, algo, given, is_for_gpu
):
    choice = choose_preset(algo, LANDER, {"device": "cuda"} | given, 1)
    wanted = GPU_PRESETS[algo] if is_for_gpu else PRESETS[given.get("variant", algo)]
    assert choice.is_for_gpu == is_for_gpu
    preset = wanted[LANDER].fallback if "n_envs" in given else wanted[LANDER]
    assert choice.preset.settings["n_envs"] == preset.settings["n_envs"]


def test_without_a_gpu_the_command_takes_the_cpus_preset():
    assert choose_preset("ppo", LANDER, {"device": "cuda"}, 1).preset == PRESETS["ppo"][LANDER]


@pytest.fixture
def emulated_as_cuda(emulated_gpu, monkeypatch):
    monkeypatch.setattr(device_choice, "why_no_gpu", lambda index=0: None)
    monkeypatch.setattr(device_choice, "_asked_device", lambda *_: CPU)
    with standing_in(emulated_gpu):
        yield


def test_a_budget_too_short_for_the_gpu_preset_gets_a_warning(emulated_as_cuda, caplog):
    agent = fastrl.A2C("CartPole-v1", device="cuda", net_arch=[4], preset=True)
    agent.learn(settings_of(agent).n_envs * settings_of(agent).n_steps)
    assert settings_of(agent).n_envs == GPU_PRESETS["a2c"]["CartPole-v1"].settings["n_envs"]
    (warning,) = caplog.messages
    assert "GPU preset is tuned for" in warning and "total_timesteps=" in warning


def test_the_command_runs_fused_reports_it_and_resumes(emulated_as_cuda, scratch_folder, capsys):
    command = "train --env LunarLander-v2 --device cuda --n-envs 4 --n-steps 8 --batch-size 16"
    command += " --learning-rate 0.01 --eval-episodes 1"
    for run, steps in (("whole", 96), ("parts", 64)):
        assert fastrl_command(f"{command} --total-timesteps {steps} --run-dir {run}") == 0
    assert "collector fused, update fused" in "".join(capsys.readouterr())
    assert fastrl_command("train --resume parts --total-timesteps 96") == 0
    summary = json.loads(Path("parts/summary.json").read_text())
    paths = [summary[key] for key in ("net_backend", "collector", "update", "fallbacks")]
    assert paths == ["native", "fused", "fused", []]
    assert same_tensors(*(fastrl.load(run).state_dict() for run in ("whole", "parts")))
