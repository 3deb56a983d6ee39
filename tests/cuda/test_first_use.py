"""What happens where a kernel is missing, wrong or cannot be launched, and to wrong arguments."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fastrl
from fastrl import ops
from fastrl._collect.native_on_gpu import NativeOnGpu
from fastrl.ops import _device
from fastrl.ops._adam import ADAM
from fastrl.ops._device import Gpu, cuda_module
from fastrl.ops._moments import UPDATE_MOMENTS
from fastrl.ops._registry import KERNELS, ON_POLICY_KERNELS
from fastrl.ops._rollout import GATHER

from support import cases, references
from support.commands import fastrl_command
from support.cuda_emulator import CPU, standing_in, take_launches
from support.internals import collector_envs_of

SMALL = {
    "preset": True,
    "n_envs": 2,
    "n_steps": 8,
    "batch_size": 16,
    "n_epochs": 1,
    "net_arch": [4],
}


def spoiled(module, name, spoil):
    """The module, but `spoil` gets the arguments of one function after each call."""

    def function(*arguments):
        getattr(module, name)(*arguments)
        spoil(*arguments)

    return SimpleNamespace(**{**vars(module), name: function})


def test_every_kernel_passes_its_check(kernels):
    fresh = Gpu(kernels.device, kernels.module)
    assert all(kernel.is_available(fresh, strict=True) for kernel in KERNELS)


def test_a_wrong_kernel_gets_one_loud_warning_and_the_reference(emulated, caplog):
    rollout = cases.rollout((9, 5))
    with standing_in(Gpu(CPU, spoiled(emulated, "gae", lambda *a: a[7][-1, -1].add_(0.01)))):
        with torch.inference_mode(), torch.autocast("cpu"):
            results = [ops.gae(*rollout)[0] for _ in range(2)]
        outputs, recorded = cases.minibatch(9, 3, gaussian=False)
        with torch.inference_mode():
            assert ops.ppo_loss_categorical(*outputs, *recorded)[0].isfinite()
    references.assert_close(results[1], references.gae(*rollout, 0.99, 0.95)[0], 1e-5)
    (line,) = caplog.messages
    assert "kernel for gae FAILED" in line and "differ" in line and "reference" in line
    assert "pip install" in line and "CMAKE_CUDA_ARCHITECTURES" in line


def test_kernels_that_cannot_be_launched_leave_training_to_the_references(emulated, caplog):
    emulated.controls.set_launches_fail(True)
    try:
        with standing_in(Gpu(CPU, emulated)):
            assert fastrl.PPO("CartPole-v1", **SMALL).learn(16).num_timesteps == 16
            failures = sum("cannot launch" in line for line in caplog.messages)
            assert failures == len(ON_POLICY_KERNELS) + 2  # The network and the environment.
            with pytest.raises(fastrl.FastRLError, match=r"FAILED.*strict"):
                fastrl.PPO("CartPole-v1", **SMALL, strict=True)
    finally:
        emulated.controls.set_launches_fail(False)


def with_spoiled_envs(module, name, spoil):
    """The module, but `spoil` gets the step buffers and the arguments after a method's call."""

    def make_envs(*arguments):
        envs = module.Envs(*arguments)
        methods = SimpleNamespace(step=envs.step, collect=envs.collect)
        return spoiled(methods, name, lambda *given: spoil(arguments[-1], given))

    return SimpleNamespace(**{**vars(module), "Envs": make_envs})


def test_a_wrong_environment_kernel_falls_back_to_the_cpu(emulated, caplog):
    module = with_spoiled_envs(emulated, "step", lambda step, _: step.rewards.add_(1))
    with standing_in(Gpu(CPU, module)):
        agent = fastrl.PPO("CartPole-v1", **SMALL).learn(16)
    assert not isinstance(collector_envs_of(agent), NativeOnGpu)
    (line,) = caplog.messages
    assert "CartPole-v1 FAILED" in line and "the CPU's" in line
    assert (agent.backend["collector"], agent.backend["update"]) == ("python", "fused")


def test_a_wrong_rollout_kernel_falls_back_to_one_launch_per_step(emulated, caplog):
    module = with_spoiled_envs(emulated, "collect", lambda _, given: given[6].add_(0.1))
    with standing_in(Gpu(CPU, module)):
        agent = fastrl.PPO("CartPole-v1", **SMALL)
        take_launches(emulated)
        agent.learn(16)
    (line,) = caplog.messages
    assert "rollout of CartPole-v1 FAILED" in line and agent.backend["collector"] == "python"
    assert take_launches(emulated).count("step_envs") == SMALL["n_steps"]


def test_a_wrong_update_kernel_falls_back_to_torch(emulated, caplog):
    module = spoiled(emulated, "run_update", lambda *given: given[6].means.mul_(1.1))
    with standing_in(Gpu(CPU, module)):
        backend = fastrl.PPO("CartPole-v1", **SMALL).learn(16).backend
    (line,) = caplog.messages
    assert "the fused network FAILED" in line and "torch's layers" in line
    assert backend["net_backend"] == "torch" and "failed their check" in backend["fallbacks"][0]


def test_a_build_without_kernels_warns_once(caplog, monkeypatch, capsys):
    gpu = Gpu(torch.device("cuda", 0), None)
    assert not any(kernel.is_available(gpu) for kernel in KERNELS)
    (line,) = caplog.messages
    assert "built without CUDA kernels" in line and "reference ops" in line
    with pytest.raises(fastrl.FastRLError, match="strict"):
        KERNELS[0].is_available(gpu, strict=True)
    monkeypatch.setattr("fastrl._cli.info.cuda_module", lambda: None)
    assert fastrl_command("info") == 0 and _device.NOT_BUILT in capsys.readouterr().out


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not installed")
def test_the_real_module_is_built_and_takes_no_cpu_tensor(capsys):
    assert fastrl_command("info") == 0 and "kernels built with nvcc" in capsys.readouterr().out
    assert "75" in cuda_module().build.partition("architectures")[2] or "CUDAARCHS" in os.environ
    with pytest.raises(fastrl.FastRLError, match="x must be on a CUDA device"):
        cuda_module().discount_cumsum(torch.ones(3), 0.9, None, torch.ones(3), 0)


def _leaves(arguments):
    for index, value in enumerate(arguments):
        if isinstance(value, list):
            yield from _leaves(value)
        elif torch.is_tensor(value):
            yield arguments, index


@pytest.mark.parametrize("kernel", ON_POLICY_KERNELS, ids=lambda kernel: kernel.name)
def test_a_tensor_that_does_not_fit_is_refused_before_any_launch(emulated, kernel):
    arguments = _device._copied(next(iter(kernel.examples(np.random.default_rng(0)))), CPU)
    take_launches(emulated)
    for holder, index in _leaves(arguments):
        right = holder[index]
        wrongs = [right[1:] if right.ndim else right[None], right.to(torch.int16)]
        if kernel is GATHER:  # Any number of rows is right, and tensors of any dtype.
            del wrongs[0 if holder is arguments else 1]
        if kernel is UPDATE_MOMENTS and right.ndim == 2:
            wrongs[0] = right[:, 1:].contiguous()
        if kernel is ADAM and right is arguments[3]:  # Fewer statistics are right too.
            wrongs[0] = right.repeat(2)
        for wrong in wrongs:
            holder[index] = wrong
            with pytest.raises(fastrl.FastRLError):
                kernel.launch(emulated, 0, *arguments)
        holder[index] = right
    assert not take_launches(emulated)
    kernel.launch(emulated, 0, *arguments)
    assert take_launches(emulated)
