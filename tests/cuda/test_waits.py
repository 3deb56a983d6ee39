"""How often the host waits for the device."""

from collections import Counter as Tally

import family
import numpy as np
import off_policy
import pytest
import torch
from emulation import standing_in, take_launches
from family import NORMALIZED
from graphs import would_wait
from on_device import SMALL, make
from torch.utils._python_dispatch import TorchDispatchMode

import fastrl
from fastrl._models import device_choice
from fastrl.ops._device import Gpu


class Waits(Gpu):
    """Counts them. The meta device has no values, so there it makes some up."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.waits, self._is_copying = Tally(), False

    def read_later(self, tensor):
        if tensor.is_meta:
            made_up = np.ones(tensor.shape)
            if tensor.ndim == 2:  # A rollout's summary: its faulty, valid and truncated rows.
                made_up[0, :3] = 0, 30, 2
        copied = made_up.copy if tensor.is_meta else super().read_later(tensor)
        self._is_copying = True

        def values():
            self.waits["read"] += self._is_copying
            self._is_copying = False
            return copied()

        return values

    def download(self, tensor, pinned):
        self.waits["download"] += 1
        if not tensor.is_meta:
            super().download(tensor, pinned)


class HiddenReads(TorchDispatchMode):
    """Counts torch's ops that would make the host wait, if their tensors were on a GPU."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += would_wait(op)
        return op(*args, **kwargs or {})


EVERYTHING = {
    **NORMALIZED,
    "batch_size": 8,
    "target_kl": 0.1,
    "desired_kl": 0.01,
    "n_critic_updates": 2,
}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("net_backend", ["native", "torch"])
def test_an_update_waits_twice_however_long_it_is(emulated, env, net_backend):
    with standing_in(Waits(torch.device("cpu"), emulated)) as gpu:
        agent = make(gpu, env, n_envs=2, net_backend=net_backend, **EVERYTHING).learn(32)
        gpu.waits.clear()
        with HiddenReads() as hidden:
            agent.learn(3 * 32)
    assert gpu.waits == {"read": 2 * 3}
    if net_backend == "native":
        # These tensors are the host's: the count of shuffles, for the actor and for the critic, and
        # the copy of a Gaussian's log-std.
        assert hidden.count == 3 * (2 + (env == "Pendulum-v1"))


@pytest.mark.parametrize("member", off_policy.MEMBERS)
def test_off_policy_steps_stay_on_the_device_and_wait_for_each_report_alone(emulated, member):
    waits = []
    for steps in (20, 60):
        with standing_in(Waits(torch.device("cpu"), emulated)) as gpu:
            agent = off_policy.make(
                member, report_steps=steps, normalize_obs=True, buffer_size=10_000
            ).learn(steps)
            gpu.waits.clear()
            take_launches(emulated)
            agent.learn(steps)
        assert take_launches(emulated).count("step_envs") == steps // 2
        waits.append(gpu.waits)
    assert waits[0] == waits[1] and waits[0].keys() == {"read"}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_every_tensor_is_on_the_device_and_nothing_else_reads_one(env, monkeypatch):
    """On the meta device, reading a value or mixing in a CPU tensor is an error."""
    meta = torch.device("meta")
    monkeypatch.setattr(device_choice, "_asked_device", lambda *_: meta)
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

    def read_later(tensor):
        copied = Gpu.read_later(real_gpu, tensor)

        def values():
            torch.cuda.set_sync_debug_mode("default")
            found = copied()
            torch.cuda.set_sync_debug_mode("error")
            return found

        return values

    monkeypatch.setattr(real_gpu, "read_later", read_later)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert agent.learn(64).num_timesteps == 96
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("member", ["a2c", "kl_penalty", "ewma"])
def test_ppos_relatives_wait_no_more_than_it_does(member, monkeypatch):
    meta = torch.device("meta")
    monkeypatch.setattr(device_choice, "_asked_device", lambda *_: meta)
    with standing_in(Waits(meta, None)) as gpu:
        family.make(member, "Pendulum-v1", n_envs=2, n_steps=16, device="cuda").learn(60)
    assert gpu.waits["read"] == 2 * 2
