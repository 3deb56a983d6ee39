"""Whole iterations on the fused kernels: what they compute, launch, report and fall back to."""

import math
from collections import Counter as Tally
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import fastrl
from fastrl._algos.common import sgd
from fastrl._config.preset_tables import GPU_PRESETS, PRESETS
from fastrl.ops._device import Gpu

from support.commands import untimed
from support.cuda_emulator import CPU, on_the_host, standing_in, take_launches
from support.internals import collector_of, shared_tensors_of, snapshot_of
from support.on_device import make
from support.on_policy import NORMALIZED
from support.toy_envs import same_tensors

T4_SHARED_MEMORY = 64 << 10
MINIBATCH = ["differentiate_tiles", "add_partial_gradients", "step_members"]
MOMENTS = ["measure_columns", "pool_columns"]
ROLLOUT = ("observations", "actions", "log_probs", "rewards", "terminated", "truncated")


def recording_orders(module, orders):
    """The module, but its update lists the rows of each epoch in `orders`."""

    def run_update(*arguments):
        *before, workspace, epochs, first_shuffle, _, stream = arguments

        def after_minibatch():
            if not (orders and orders[-1].equal(workspace[0][0].cpu())):
                orders.append(workspace[0][0].cpu().clone())
            return False

        exchanges = (None, None, after_minibatch)
        return module.run_update(*before, workspace, epochs, first_shuffle, exchanges, stream)

    return SimpleNamespace(**vars(module) | {"run_update": run_update})


def one_iteration(agent):
    report = untimed(next(agent.iterate(1e9)))
    buffer = collector_of(agent).buffer
    rollout = {name: buffer[name].cpu() for name in (*ROLLOUT, "advantages", "returns")}
    return report, rollout, snapshot_of(agent).tensors


@pytest.mark.parametrize(
    ("env", "steps", "settings"),
    [
        ("LunarLander-v3", 100, {"ent_coef": 0.01, "normalize_obs": True, "normalize_value": True}),
        ("Pendulum-v1", 30, {**NORMALIZED, "max_episode_steps": 11, "desired_kl": 1e-3}),
    ],
)
def test_an_iteration_gives_the_cpus_rollout_and_from_the_same_minibatches_its_weights(
    kernels, monkeypatch, env, steps, settings
):
    settings = settings | {"preset": False, "n_envs": 5, "n_steps": steps, "n_epochs": 2}
    settings |= {"batch_size": 2 * steps, "learning_rate": 1e-3}
    agent, orders = fastrl.PPO(env, device=str(kernels.device), **settings), []
    assert agent.backend["collector"] == agent.backend["update"] == "fused"
    monkeypatch.setattr(kernels, "module", recording_orders(kernels.module, orders))
    report, rollout, tensors = one_iteration(agent)
    assert len(orders) == 2 and report["episodes"] > 0 and report["gradient_steps"] == 6

    monkeypatch.setattr(sgd, "shuffle", lambda rows, key, step: rows.copy_(orders[step - 1]))
    with on_the_host():
        on_cpu = fastrl.PPO(env, device="cpu", **settings)
        start = on_cpu.state_dict()
        cpu_report, cpu_rollout, cpu_tensors = one_iteration(on_cpu)
    # A real GPU's sines round differently, and a lander's contacts magnify that.
    tolerance = 1e-2 if kernels.device.type == "cuda" else 2e-5
    torch.testing.assert_close(rollout, cpu_rollout, rtol=tolerance, atol=5 * tolerance)
    assert report == pytest.approx(cpu_report, rel=10 * tolerance, abs=1e-6)
    for name, before in start.items():
        change, cpu_change = tensors[name] - before, cpu_tensors[name] - before
        assert (change - cpu_change).norm() <= 20 * tolerance * cpu_change.norm(), name


def test_both_thread_orders_give_the_same_bits(emulated_gpu):
    results = []
    for is_reversed in (False, True):
        emulated_gpu.module.controls.set_reversed(is_reversed)
        with standing_in(emulated_gpu):
            agent = make(emulated_gpu, "Pendulum-v1", n_envs=20, batch_size=150, **NORMALIZED)
            results.append(snapshot_of(agent.learn(640)).tensors)
    assert same_tensors(*results)


def test_a_short_run_learns_cartpole(emulated_gpu):
    settings = {"n_envs": 32, "n_steps": 32, "batch_size": 256, "n_epochs": 4, "net_arch": [16]}
    with standing_in(emulated_gpu):
        agent = make(emulated_gpu, "CartPole-v1", **settings, learning_rate=0.01, **NORMALIZED)
        reports = list(agent.iterate(20_480))
    assert agent.backend["fallbacks"] == []
    assert reports[0]["episode_return"] < 30 and reports[-1]["episode_return"] > 100


def launches_of_an_iteration(gpu, kind, env, **settings):
    with standing_in(gpu):
        agent = kind(env, preset=False, net_arch=[8], n_envs=4, **settings)
        reports = agent.iterate(1e9)
        next(reports)
        take_launches(gpu.module)
        next(reports)
    return take_launches(gpu.module)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(("steps", "epochs", "minibatches"), [(8, 1, 2), (20, 3, 5)])
def test_a_rollout_takes_one_launch_and_a_minibatch_takes_three(
    emulated_gpu, env, steps, epochs, minibatches
):
    settings = {"n_steps": steps, "n_epochs": epochs, "batch_size": 16, "target_kl": 9}
    launches = launches_of_an_iteration(emulated_gpu, fastrl.PPO, env, **settings, **NORMALIZED)
    update = epochs * ["begin_epoch", *minibatches * MINIBATCH]
    assert launches == [
        *("collect_rollout", "count_rows", "list_rows"),
        *("sum_rewards", *MOMENTS),
        *("forward_tiles", "forward_tiles", "trace_advantages"),
        *MOMENTS,  # For the explained variance.
        *(*MOMENTS, "standardize"),
        *update,
        *(*MOMENTS, "derive_scaling"),
    ]


def test_a2c_takes_the_same_kernels(emulated_gpu):
    launches = Tally(launches_of_an_iteration(emulated_gpu, fastrl.A2C, "CartPole-v1"))
    assert [launches[name] for name in ("collect_rollout", *MINIBATCH, "gather_rows")] == [
        1,
        1,
        1,
        1,
        0,
    ]


def test_any_other_environment_takes_one_launch_a_step_for_the_policy(emulated_gpu):
    settings = {"env_backend": "gymnasium", "n_steps": 7, "n_epochs": 1, "batch_size": None}
    launches = launches_of_an_iteration(emulated_gpu, fastrl.PPO, "CartPole-v1", **settings)
    assert launches[:14] == 7 * ["step_policy", "record_step"]
    assert launches.count("differentiate_tiles") == 1


def custom_loss(outputs, batch, loss):
    return loss


@pytest.mark.parametrize(
    ("kind", "settings", "collector", "update", "cause"),
    [
        (fastrl.PPO, {"n_critic_updates": 2, "clip_range_vf": 0.2}, "fused", "fused", None),
        (fastrl.PPO, {"shared_trunk": True, "bounds_loss_coef": 1}, "fused", "fused", None),
        (fastrl.PPO, {"frame_stack": 2}, "python", "fused", "frame_stack=2"),
        (fastrl.PPO, {"env_backend": "gymnasium"}, "python", "fused", "env_backend=gymnasium"),
        (fastrl.PPO, {"loss": custom_loss}, "fused", "python", "loss="),
        (fastrl.PPO, {"variant": "kl_penalty"}, "fused", "python", "variant=kl_penalty"),
        (fastrl.PPO, {"net_arch": [128, 128]}, "python", "python", "net_arch=[128, 128]"),
        (fastrl.PPO, {"critic_net_arch": [4] * 8}, "python", "python", "critic_net_arch="),
        (fastrl.PPO, {"net_backend": "torch"}, "python", "python", "net_backend=torch"),
        (fastrl.TRPO, {}, "fused", "python", "algo=trpo"),
    ],
)
def test_the_agent_reports_the_path_that_runs(
    emulated_gpu, kind, settings, collector, update, cause
):
    small = {"preset": False, "n_envs": 2, "n_steps": 8, "batch_size": 8, "net_arch": [8]}
    with standing_in(emulated_gpu):
        agent = kind("Pendulum-v1", **small | settings)
        take_launches(emulated_gpu.module)
        backend = agent.learn(16).backend
    launches = take_launches(emulated_gpu.module)
    assert (backend["collector"], backend["update"]) == (collector, update)
    assert ("collect_rollout" in launches) == (collector == "fused")
    assert ("gather_rows" not in launches) == (update == "fused")
    assert (backend["net_backend"] == "native") == ("fused" in (collector, update))
    assert [cause in sentence for sentence in backend["fallbacks"]] == [True] * (cause is not None)


@contextmanager
def shared_memory(module, size):
    module.controls.set_shared_memory_limit(size)
    try:
        yield
    finally:
        module.controls.set_shared_memory_limit(T4_SHARED_MEMORY)


@pytest.mark.parametrize("shared_trunk", [False, True])
def test_a_network_is_fused_exactly_if_it_fits(emulated_gpu, shared_trunk):
    module, settings = emulated_gpu.module, {"net_arch": [50, 61], "shared_trunk": shared_trunk}
    needed = module.tower_shared_bytes([3, 50, 61, 2 + shared_trunk])
    with standing_in(emulated_gpu):
        with shared_memory(module, needed):
            assert make(emulated_gpu, "Pendulum-v1", **settings).learn(1).backend["fallbacks"] == []
        with shared_memory(module, needed - 1):
            agent = make(emulated_gpu, "Pendulum-v1", **settings).learn(1)
            with pytest.raises(fastrl.FastRLError, match=r"native cannot.*3-50-61.*shared memory"):
                make(emulated_gpu, "Pendulum-v1", **settings, net_backend="native")
    (sentence,) = agent.backend["fallbacks"]
    assert agent.backend["net_backend"] == "torch" and "shared memory" in sentence


@pytest.mark.parametrize("algo", GPU_PRESETS)
def test_each_native_environment_has_a_gpu_preset_that_fits_a_t4(emulated_gpu, algo):
    assert emulated_gpu.module.shared_memory_limit(0) == T4_SHARED_MEMORY
    assert GPU_PRESETS[algo].keys() == PRESETS["a2c"].keys()
    for env, preset in GPU_PRESETS[algo].items():
        settings = {**preset.settings, "n_envs": 256, "preset": False}
        with standing_in(emulated_gpu):
            assert getattr(fastrl, algo.upper())(env, **settings).backend["fallbacks"] == []
        assert preset.timesteps % (preset.settings["n_envs"] * preset.settings["n_steps"]) == 0


@pytest.mark.parametrize("name", ["actor.layers.0.weight", "critic.layers.0.weight"])
def test_a_nan_weight_is_an_error_and_spreads_no_further(kernels, name):
    agent = make(kernels, "CartPole-v1", n_envs=2)
    weights = agent.state_dict()
    shared_tensors_of(agent)[name].fill_(math.nan)
    with pytest.raises(
        fastrl.FastRLError, match="policy's outputs" if "actor" in name else "diverged"
    ):
        agent.learn(1)
    after = agent.state_dict()
    assert all(after[other].equal(weights[other]) for other in weights if other != name)


def test_a_device_out_of_memory_says_what_to_lower(emulated):
    def run_update(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9 GiB.\nMore advice")

    with standing_in(Gpu(CPU, emulated)) as gpu:
        agent = make(gpu, "CartPole-v1")
        gpu.module = SimpleNamespace(**vars(emulated) | {"run_update": run_update})
        with pytest.raises(fastrl.FastRLError, match=r"Lower n_envs.*allocate 9 GiB\.$") as caught:
            agent.learn(1)
    assert isinstance(caught.value, torch.OutOfMemoryError)
