import numpy as np
import pytest
import torch

from fastrl import FastRLError, ops
from fastrl.ops import reference

from support import cases, references
from support.references import assert_close

both = pytest.mark.parametrize("impl", [ops, reference], ids=["kernel", "reference"])


def check_against_definition(impl, dtype, rng):
    shape = [int(rng.choice(cases.ODD_SIZES)) for _ in range(rng.integers(1, 3))]
    shape += [int(rng.integers(1, 4))] * (len(shape) == 2 and rng.random() < 0.3)
    gamma, gae_lambda = rng.choice([0.0, 0.5, 0.99, 1.0], 2).tolist()
    inputs = cases.rollout(shape, dtype, end_rate=rng.choice([0, 0.1, 0.9]))
    given = [cases.disguised(tensor, rng) for tensor in inputs]
    expected = references.gae(*inputs, gamma, gae_lambda)
    for actual, wanted in zip(impl.gae(*given, gamma, gae_lambda), expected, strict=True):
        assert actual.dtype == dtype
        assert_close(actual, wanted, cases.TOLERANCE[dtype])
    for dones, ends in ((given[3], inputs[3]), (None, np.zeros(shape))):
        wanted = references.discounted_sums(inputs[0], gamma, ends)
        assert_close(impl.discount_cumsum(given[0], gamma, dones), wanted, cases.TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", cases.TOLERANCE)
def test_kernels_match_the_definition(isa, dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        check_against_definition(ops, dtype, rng)


@pytest.mark.parametrize("dtype", cases.TOLERANCE)
def test_the_references_match_the_definition(dtype):
    rng = np.random.default_rng(1)
    for _ in range(20):
        check_against_definition(reference, dtype, rng)


@pytest.mark.parametrize("shape", [(5000,), (3, 32768), (5, 16385), (70, 1001)])
def test_large_shapes_are_right_and_the_same_on_any_thread_count(isa, shape):
    inputs = cases.rollout(shape, end_rate=0.01)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(ops.gae(*inputs)[0])
    assert all(torch.equal(results[0], other) for other in results)
    assert_close(results[0], references.gae(*inputs, 0.99, 0.95)[0], 2e-5)


@both
@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 10.9), (True, False, 1), (True, True, 1)]
)
def test_only_a_time_limit_bootstraps(impl, terminated, truncated, target):
    floats = torch.tensor([[1.0, 0.0], [4.0, -10.0], [10.0, 0.0]])
    flags = torch.tensor([[terminated, False], [truncated, False]])
    assert impl.gae(*floats, *flags, 0.99)[1][0].item() == pytest.approx(target)


@both
@pytest.mark.parametrize("envs", [1, 19])
def test_nothing_leaks_across_episodes_not_even_nan(impl, envs):
    rewards, values, next_values, terminated, truncated = cases.rollout((9, envs), end_rate=0)
    terminated[2] = truncated[5] = True
    before, _ = impl.gae(rewards, values, next_values, terminated, truncated)
    rewards[6:] = next_values[2] = torch.nan
    after, _ = impl.gae(rewards, values, next_values, terminated, truncated)
    assert torch.equal(after[:6], before[:6])
    assert after[6:].isnan().all()


@both
def test_lambda_one_gives_the_discounted_return(impl):
    rewards, values = torch.randn(30, 3).double(), torch.randn(31, 3).double()
    terminated = torch.rand(30, 3) < 0.1
    terminated[-1] = True
    _, returns = impl.gae(
        rewards, values[:-1], values[1:], terminated, terminated & False, 0.9, 1.0
    )
    assert_close(returns, impl.discount_cumsum(rewards, 0.9, terminated), 1e-12)


@both
@pytest.mark.parametrize("flag_type", [torch.bool, torch.uint8, torch.int64, torch.float32])
def test_flags_of_any_type_cover_all_reward_components(impl, flag_type):
    floats, flags = cases.rollout((6, 4, 4))[:3], cases.rollout((6, 4), end_rate=0.3)[3:]
    wanted, _ = references.gae(*floats, *(f[..., None].expand(6, 4, 4) for f in flags), 0.99, 0.95)
    given = flags[0].to(flag_type), flags[1].to(flag_type)[..., None]
    assert_close(impl.gae(*floats, *given)[0], wanted, 1e-5)


@both
@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_empty_rollouts(impl, shape):
    assert impl.gae(*cases.rollout(shape))[0].shape == shape


@both
def test_out_is_filled_whatever_its_layout(impl):
    rng = np.random.default_rng(0)
    inputs = cases.rollout((7, 5))
    for _ in range(12):
        out = tuple(cases.disguised(torch.zeros(7, 5), rng) for _ in range(2))
        results = impl.gae(*inputs, out=out)
        assert results[0] is out[0] and results[1] is out[1]
        assert_close(torch.stack(out), np.stack(references.gae(*inputs, 0.99, 0.95)), 1e-5)


def test_out_may_not_overlap_an_input():
    rewards, _, _, *flags = cases.rollout((4, 2))
    values = torch.randn(5, 2)
    with pytest.raises(FastRLError, match="shares memory with"):
        ops.gae(rewards, values[:-1], values[1:], *flags, out=(torch.empty(4, 2), values[:-1]))


def test_half_precision_falls_back_to_the_reference_and_sums_in_float32():
    sums = ops.discount_cumsum(torch.ones(1024, dtype=torch.bfloat16), 1.0)
    assert (sums.dtype, sums[0].item()) == (torch.bfloat16, 1024)


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": torch.zeros(4, 3)}, r"values must have shape \[4, 2\], not \[4, 3\]"),
        ({"next_values": torch.zeros(4, 2).double()}, "next_values is torch.float64"),
        ({"values": torch.zeros(4, 2, device="meta")}, "values is on meta"),
        ({"terminated": torch.zeros(4)}, "terminated must have shape"),
        ({"rewards": torch.zeros(4, 2).long()}, "rewards must have a floating-point dtype"),
        ({"rewards": np.zeros((4, 2))}, "rewards must be a torch.Tensor, not ndarray"),
        ({"rewards": torch.zeros(4, 2).to_sparse()}, "rewards must be a dense tensor"),
        ({"rewards": torch.zeros(())}, "at least one dimension"),
        ({"rewards": torch.zeros(1, 1, 1, 1)}, r"\[T, N, V\]"),
        ({"gamma": 1.5}, "gamma must be a number from 0 to 1"),
        ({"gae_lambda": float("nan")}, "gae_lambda must be a number"),
        ({"gamma": "0.9"}, "gamma must be a number"),
        ({"out": torch.zeros(4, 2)}, "out must be a pair"),
        ({"out": (torch.zeros(4, 2), torch.zeros(2, 4))}, r"out\[1\] must have shape"),
        ({"out": (torch.zeros(4, 2),) * 2}, "shares memory"),
        ({"out": (torch.zeros(4, 2, requires_grad=True), torch.zeros(4, 2))}, "no gradient"),
    ],
)
def test_bad_arguments_are_named(impl, change, message):
    names = ("rewards", "values", "next_values", "terminated", "truncated")
    with pytest.raises(FastRLError, match=message):
        impl.gae(**{**dict(zip(names, cases.rollout((4, 2)), strict=True)), **change})
