"""The kernels that only training uses, and their fallbacks, against independent references."""

import math

import numpy as np
import pytest
import torch

import fastrl
from fastrl._collect.native_on_gpu import NativeOnGpu
from fastrl._distributed.base import SINGLE_PROCESS
from fastrl._envs.native.registry import NATIVE_ENVS, NativeTask
from fastrl._envs.native.vec_env import NativeEnvs
from fastrl._envs.spaces import ActionCodec
from fastrl._models.normalizers import RunningMoments
from fastrl._models.optim import StepRule
from fastrl.ops._rollout import RECORD, shuffle_on_device
from fastrl.ops._sample import SAMPLE

from support import references
from support.adam_checks import DECISIONS, check_against_float64
from support.references import assert_close

KEY, FIRST, STEP = 0xF234_5678_9ABC_DEF0, 1000, 2**32 + 5


def sample(gpu, policy, log_std=None):
    policy, log_std = (x if x is None else x.to(gpu.device) for x in (policy, log_std))
    actions = policy.new_zeros(len(policy), dtype=torch.int64) if log_std is None else policy * 0
    log_probs = policy.new_zeros(len(policy))
    SAMPLE(gpu, policy, log_std, (KEY, FIRST, STEP), actions, log_probs)
    return actions.cpu(), log_probs.cpu()


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (33, 2), (31, 7), (257, 5)])
def test_sampling(gpu, rows, size):
    policy, log_std = 2 * torch.randn(rows, size), torch.randn(rows, size) / 2
    classes, log_probs = sample(gpu, policy)
    assert classes.tolist() == references.drawn_classes(policy, KEY, STEP, FIRST)
    assert_close(log_probs, references.distribution(policy.double()).log_prob(classes), 1e-5)

    actions, log_probs = sample(gpu, policy, log_std)
    noise = references.drawn_normals(rows, size, KEY, STEP, FIRST)
    assert_close(actions, policy + noise * log_std.exp(), 1e-5)
    exact = references.distribution(policy.double(), log_std.double())
    assert_close(log_probs, exact.log_prob(actions.double()), 1e-5)


@pytest.mark.parametrize("gaussian", [False, True])
def test_outputs_that_are_not_finite_give_a_usable_action_and_a_fault(gpu, gaussian):
    policy = torch.tensor([[0, math.nan], [math.inf, 0], [0, 0]])
    actions, log_probs = sample(gpu, policy, torch.zeros(3, 2) if gaussian else None)
    assert log_probs.isfinite().tolist() == [False, False, True]
    assert actions.isfinite().all() and (gaussian or set(actions.tolist()) <= {0, 1})


@pytest.mark.parametrize(("envs", "size"), [(1, 1), (33, 1), (70, 9), (2, 300)])
@pytest.mark.parametrize("keeps_every_successor", [False, True])
def test_recording(gpu, envs, size, keeps_every_successor):
    tables, (rewards, returns) = (
        torch.randn(2, envs, size),
        torch.randn(2, envs, dtype=torch.float64),
    )
    flags, lengths = torch.rand(3, envs) < torch.tensor([[0.3], [0.4], [0.8]]), torch.arange(envs)
    tables[:, -1, -1], rewards[0] = torch.tensor([0, -math.inf]), 1e300
    step = [x.to(gpu.device, copy=True) for x in (*tables, rewards, *flags)]
    likes = (*tables, rewards.float(), *flags, returns, lengths, torch.zeros(envs, 2))
    fields = [*map(torch.zeros_like, likes), returns.clone(), lengths.clone()]
    fields = [x.to(gpu.device) for x in fields]
    RECORD(gpu, step, fields[0], fields[1:], 0, keeps_every_successor)
    for env, found in enumerate(zip(*(field.tolist() for field in fields), strict=True)):
        valid = bool(flags[2, env])
        terminated, truncated = (valid and bool(flag) for flag in flags[:2, env])
        reward = rewards[env] if valid else torch.tensor(0.0)
        bootstraps = truncated and not terminated
        episode, none = [float(returns[env] + reward), env + valid], [0, 0]
        ended, running = (episode, none) if terminated or truncated else (none, episode)
        successor = [0] * size
        if bootstraps or keeps_every_successor:
            successor = tables[int(terminated or truncated), env].tolist()
        faults = [math.inf if valid and env == 0 else 0, -math.inf if -math.inf in successor else 0]
        observations = [tables[0, env].tolist(), successor]
        outcome = [reward.float().item(), terminated or not valid, truncated, valid]
        assert list(found) == [*observations, *outcome, *ended, faults, *running]


def test_a_buffer_on_the_device_gathers_any_fields(gpu):
    dtypes = (torch.float32, torch.int64, torch.bool, torch.uint8, torch.float16)
    fields = {f"{t}{shape}": (shape, t) for t in dtypes for shape in ((), (3,), (4, 5))}
    buffer = fastrl.RolloutBuffer(7, 11, fields, device=gpu.device)
    steps = {
        n: torch.randint(2, 99, (7, 11, *s)).remainder(2 if t == torch.bool else 99).to(t)
        for n, (s, t) in fields.items()
    }
    for step in range(7):
        buffer.record(step, **{name: values[step] for name, values in steps.items()})
    for count in (0, 1, 33, 300):
        rows = torch.randint(77, (count,))
        for name, found in buffer.gather(rows).items():
            assert found.device == gpu.device and found.cpu().equal(steps[name].flatten(0, 1)[rows])
    name = "torch.int64()"
    seen = torch.cat([batch[name] for batch in buffer.minibatches(20)]).cpu()
    assert sorted(seen.tolist()) == sorted(steps[name].flatten().tolist())
    with pytest.raises(fastrl.FastRLError, match="row 77 is outside"):
        buffer.gather([77])
    with pytest.raises(fastrl.FastRLError, match=r"must have shape \[11\]"):
        buffer.record(0, **{name: torch.zeros(1, dtype=torch.int64)})


def test_indices_outside_a_tensor_are_never_read(kernels):
    module, table = kernels.module, torch.ones(4, 3, device=kernels.device)
    rows, out = torch.tensor([3, 4, -1], device=kernels.device), torch.zeros_like(table[:3])
    module.gather([table], rows, [out], kernels.stream())
    assert out.isnan().all(1).tolist() == [False, True, True]
    moments = RunningMoments(3, SINGLE_PROCESS, kernels.device)
    moments.update(table, rows)
    assert moments.mean.tolist() == [0, 0, 0]


def test_a_shuffle_is_a_permutation_that_its_key_and_step_decide(gpu):
    def shuffled(*key):
        shuffle_on_device(rows := torch.arange(0, 2000, 2, device=gpu.device), *key)
        return tuple(rows.tolist())

    orders = {shuffled(KEY, 1), shuffled(KEY, 1), shuffled(KEY, 2), shuffled(KEY + 1, 1)}
    assert len(orders) == 3 and all(sorted(order) == list(range(0, 2000, 2)) for order in orders)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e4), (torch.float64, 1e9)])
@pytest.mark.parametrize("width", [1, 3, 33, 257])
def test_moments(gpu, width, dtype, offset):
    moments, seen = RunningMoments(width, SINGLE_PROCESS, gpu.device), []
    for count in (1, 0, 31, 20_000 // width):
        table = torch.randn(count + 5, width, dtype=dtype) + offset
        table[:, 1:2] = 7
        rows = None if count == 31 else torch.randperm(count + 5)[:count]
        moments.update(table.to(gpu.device), rows if rows is None else rows.to(gpu.device))
        seen.append((table if rows is None else table[rows]).double().numpy())
    everything = np.concatenate(seen)
    assert moments.count == len(everything)
    np.testing.assert_allclose(moments.mean.cpu(), everything.mean(0), rtol=1e-13)
    np.testing.assert_allclose(moments.variance.cpu(), everything.var(0), rtol=1e-6, atol=1e-20)
    before = moments.mean.clone()
    moments.update(torch.full((2, width), math.inf, device=gpu.device))
    assert moments.mean.equal(before) and moments.variance.isfinite().all()


@pytest.mark.parametrize("size", [1, 33, 257, 256 * 256 + 9])
def test_adam(gpu, size):
    check_against_float64(gpu.device, size, 3, StepRule(0.01, 0.5, 0.1))
    check_against_float64(gpu.device, size, 2, StepRule(0.01), rms_prop_epsilon=1e-3)


@pytest.mark.parametrize("check", DECISIONS)
def test_the_decisions_around_adams_step(gpu, check):
    check(gpu.device)


def test_the_example_header_compiles_for_a_gpu(emulated):
    """The sanitizer build has it on the CPU too, so there the next test also runs it."""
    assert "PointMass-v0" in emulated.ENV_IDS


@pytest.mark.parametrize("env_id", NATIVE_ENVS)
def test_environments_step_and_reset_as_on_the_cpu(kernels, env_id):
    """The CPU's are tested against Gymnasium's, and the emulated kernels give the same bits."""
    windy = {"enable_wind": True} if env_id == "LunarLander-v3" else {}
    task, rng = NativeTask.build(env_id, NATIVE_ENVS[env_id], windy, 90), np.random.default_rng(0)
    host, codec = NativeEnvs(task, 67, 1), ActionCodec(task.spaces()[1])
    envs = NativeOnGpu(NativeEnvs(task, 67, 1), codec, kernels)
    host.reset(5)
    envs.reset(5)
    tolerance, endings = 1e-3 if kernels.device.type == "cuda" else 0, 0
    for _ in range(100):
        if tolerance:
            envs.load_state_dict(host.state_dict())
        actions = rng.integers(codec.size, size=67)
        if codec.continuous:
            actions = 2 * rng.standard_normal((67, codec.size), np.float32)
        step = envs.step(torch.from_numpy(actions).to(kernels.device))
        host.step(codec.decode(actions))
        ended = host.buffers.terminated | host.buffers.truncated
        for name, found, wanted in zip(step._fields, step, host.buffers, strict=True):
            rows = ended if name == "final_observations" else slice(None)
            np.testing.assert_allclose(found.cpu()[rows], wanted[rows], tolerance, tolerance)
        endings += ended.sum()
    assert endings >= 67
    assert tolerance or np.array_equal(envs.state_dict()["state"], host.state_dict()["state"])
