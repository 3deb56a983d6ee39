"""What `auto` takes beside a GPU, and what a preset becomes on one."""

import pytest

from fastrl import FastRLError
from fastrl._config.ppo import PPOSettings
from fastrl._config.presets import find_preset
from fastrl._models import backend


@pytest.mark.parametrize(
    ("settings", "needs", "device", "reason"),
    [
        ({}, {}, "cpu", "small network on few environments"),
        ({"n_envs": 16384, "batch_size": 64}, {}, "cpu", "small network"),
        ({"n_envs": 16384, "batch_size": 65536}, {}, "cuda", "faster than the CPU"),
        ({"net_arch": (1024, 1024), "batch_size": 512}, {}, "cuda", "faster than the CPU"),
        ({}, {"autograd": "your own modules"}, "cuda", "torch"),
        ({}, {"envs_gpu": "cuda:1"}, "cuda:1", "environments are there"),
    ],
)
def test_auto_beside_a_gpu(monkeypatch, settings, needs, device, reason):
    monkeypatch.setattr(backend, "why_no_gpu", lambda index=0: None)
    chosen = backend.choose_backends(PPOSettings(threads=8, **settings), backend.Needs(8, **needs))
    assert str(chosen.device) == device and reason in chosen.device_reason


@pytest.mark.parametrize(
    ("given", "batch"), [({}, 256), ({"n_envs": 4}, 256), ({"n_envs": 16384}, 131_072)]
)
def test_a_presets_minibatch_grows_with_the_environments_on_a_gpu(given, batch):
    assert find_preset("ppo", "CartPole-v1", given, on_gpu=True).settings["batch_size"] == batch


def test_the_choices_beside_a_gpu(monkeypatch):
    def choose(own_modules=False, **settings):
        backends = backend.choose_backends(
            PPOSettings(**settings), backend.Needs(8, "your own modules" if own_modules else None)
        )
        return str(backends.device), backends.net

    monkeypatch.setattr(backend, "why_no_gpu", lambda index=0: None)
    assert choose() == ("cpu", "native")
    assert choose(own_modules=True) == ("cuda", "torch")
    assert choose(device="cuda:1") == ("cuda:1", "torch")
    with pytest.raises(FastRLError, match="CPU only"):
        choose(device="cuda", net_backend="native")
