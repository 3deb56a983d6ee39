"""Every tensor is where it should be, and the host seldom waits for the device."""

import pytest
import torch

import fastrl
from fastrl.ops._device import Gpu

from support import off_policy, on_policy
from support.cuda_emulator import take_launches
from support.device_memory import distant_gpu
from support.internals import collector_of, policy_of, shared_tensors_of
from support.on_device import SMALL, make
from support.on_policy import NORMALIZED

EVERYTHING = {
    **NORMALIZED,
    "batch_size": 8,
    "target_kl": 0.1,
    "desired_kl": 0.01,
    "n_critic_updates": 2,
    "reward_clip": 1,
}


@pytest.fixture
def distant(emulated):
    with distant_gpu(emulated) as gpu:
        yield gpu


def waits_of_a_report(gpu, agent):
    """The first report also resets the environments."""
    reports = agent.iterate(1e9)
    next(reports)
    gpu.take_waits()
    next(reports)
    return gpu.take_waits()


def test_the_imitated_device_finds_misplaced_tensors_and_waits(distant):
    there = torch.tensor([1.0, 2.0], device=distant.device)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2)
    assert (2 * there).sum().item() == 6 and there.cpu().tolist() == [1, 2]
    assert distant.take_waits() == {"blocking copy": 2, "aten._local_scalar_dense.default": 1}


@pytest.mark.parametrize("env", on_policy.ENVS)
def test_a_fused_update_waits_twice_however_long_it_is(distant, env):
    agent = fastrl.PPO(env, **SMALL, **EVERYTHING, n_envs=2, max_episode_steps=9, device="cuda")
    assert waits_of_a_report(distant, agent) == {"read": 2}
    tensors = shared_tensors_of(agent) | collector_of(agent).buffer._fields
    assert {name for name, tensor in tensors.items() if tensor.is_cpu} == {"algorithm.shuffles"}


@pytest.mark.parametrize("member", ["a2c", "ppo", "kl_penalty", "ewma"])
@pytest.mark.parametrize("net_backend", ["native", "torch"])
def test_ppo_variants_and_torch_layers_wait_no_more_often(distant, member, net_backend):
    # Any device but a real GPU gets its shuffles from the host, so these take none.
    settings = {} if member == "a2c" else {"batch_size": None}
    agent = on_policy.make(
        member, "Pendulum-v1", n_steps=8, net_backend=net_backend, device="cuda", **settings
    )
    assert waits_of_a_report(distant, agent) == {"read": 2}


def test_without_kernels_it_waits_for_each_steps_actions_too():
    with distant_gpu(None) as gpu:
        agent = fastrl.PPO(
            "Pendulum-v1", **SMALL, **EVERYTHING | {"batch_size": None}, n_envs=2, device="cuda"
        )
        assert waits_of_a_report(gpu, agent) == {"read": 2, "blocking copy": SMALL["n_steps"]}


@pytest.mark.parametrize("member", off_policy.MEMBERS)
def test_off_policy_steps_stay_on_the_device_and_wait_only_for_a_report(distant, emulated, member):
    waits = []
    for steps in (10, 20):
        settings = {"report_steps": steps, "learning_starts": 4, "buffer_size": 10_000}
        agent = off_policy.make(member, normalize_obs=True, device="cuda", **settings)
        take_launches(emulated)
        waits.append(waits_of_a_report(distant, agent))
        assert take_launches(emulated).count("step_envs") == agent.num_timesteps // 2
    assert waits[0] == waits[1] and waits[0].total() <= 7


def test_a_checkpoint_moves_to_the_device_and_back(distant, tmp_path):
    settings = {**NORMALIZED, "batch_size": None, "n_envs": 2}
    fastrl.PPO("Pendulum-v1", **SMALL, **settings, device="cpu").learn(32).save(tmp_path / "first")
    there = fastrl.load(tmp_path / "first", device="cuda").learn(32)
    assert there.backend["update"] == "fused" and policy_of(there).actor.parameters.is_meta
    there.save(tmp_path / "second")
    back = fastrl.load(tmp_path / "second", device="cpu").learn(32)
    stayed = fastrl.load(tmp_path / "first", device="cpu").learn(64)
    torch.testing.assert_close(back.state_dict(), stayed.state_dict(), rtol=1e-3, atol=1e-5)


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
