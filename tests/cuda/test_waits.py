"""How often the host waits for the device."""

from collections import Counter as Tally

import family
import numpy as np
import pytest
import torch
from emulation import standing_in
from family import NORMALIZED
from on_device import SMALL, make

import fastrl
from fastrl._models import backend
from fastrl.ops._device import Gpu


class Waits(Gpu):
    """Counts them. The meta device has no values, so there it makes some up."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.waits = Tally()

    def read(self, tensor):
        self.waits["read"] += 1
        if not tensor.is_meta:
            return super().read(tensor)
        return np.concatenate([[1, 30, 2, 1], np.ones(len(tensor) - 4)])

    def download(self, tensor, pinned):
        self.waits["download"] += 1
        if not tensor.is_meta:
            super().download(tensor, pinned)


EVERYTHING = {
    **NORMALIZED,
    "batch_size": 8,
    "target_kl": 0.1,
    "desired_kl": 0.01,
    "n_critic_updates": 2,
}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_an_update_waits_twice_however_long_it_is(emulated, env):
    with standing_in(Waits(torch.device("cpu"), emulated)) as gpu:
        make(gpu, env, n_envs=2, **EVERYTHING).learn(3 * 32)
    assert gpu.waits == {"read": 2 * 3}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_every_tensor_is_on_the_device_and_nothing_else_reads_one(env, monkeypatch):
    """On the meta device, reading a value or mixing in a CPU tensor is an error."""
    meta = torch.device("meta")
    monkeypatch.setattr(backend, "_asked_device", lambda *_: meta)
    with standing_in(Waits(meta, None)) as gpu:
        agent = fastrl.PPO(
            env, **SMALL, **EVERYTHING, n_envs=2, device="cuda", reward_clip=1
        ).learn(60)
    assert gpu.waits == {"read": 2 * 2, "download": 2 * 16}
    trainer = agent._trainer
    tensors = trainer.tensors() | trainer.state.collector._buffer._fields
    assert {name for name, tensor in tensors.items() if not tensor.is_meta} == {
        "algorithm.shuffles"
    }


def test_torch_sees_no_other_wait(real_gpu, monkeypatch):
    agent = make(real_gpu, "CartPole-v1", n_envs=2, max_episode_steps=5, **EVERYTHING).learn(32)

    def read(tensor):
        torch.cuda.set_sync_debug_mode("default")
        values = tensor.cpu().numpy()
        torch.cuda.set_sync_debug_mode("error")
        return values

    monkeypatch.setattr(real_gpu, "read", read)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert agent.learn(64).num_timesteps == 96
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("member", ["a2c", "kl_penalty", "ewma"])
def test_ppos_relatives_wait_no_more_than_it_does(member, monkeypatch):
    meta = torch.device("meta")
    monkeypatch.setattr(backend, "_asked_device", lambda *_: meta)
    with standing_in(Waits(meta, None)) as gpu:
        family.make(member, "Pendulum-v1", n_envs=2, n_steps=16, device="cuda").learn(60)
    assert gpu.waits["read"] == 2 * 2
