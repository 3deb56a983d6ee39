"""The public ops on the CUDA kernels, against the float64 references."""

import math

import numpy as np
import pytest
import torch

from fastrl import FastRLError, ops
from fastrl.ops._ppo_loss import PPO_LOSS

from support import cases, references
from support.cases import TOLERANCE, widened
from support.references import assert_close

DTYPES = pytest.mark.parametrize("dtype", TOLERANCE)
# On both sides of where the scan over time takes over, and off every warp, block and unrolling.
WIDE = [(1,), (7, 1), (9, 33), (17, 129), (127, 5), (5, 43, 3), (129, 2049)]
LONG = [(128,), (1001,), (130, 2), (257, 3), (300, 9), (129, 5, 7)]


def moved(gpu, *values):
    return [x.to(gpu.device, copy=True) if torch.is_tensor(x) else x for x in values]


@DTYPES
@pytest.mark.parametrize("shape", WIDE + LONG, ids=str)
def test_scans_match_float64(kernels, shape, dtype):
    rollout = cases.rollout(shape, dtype, end_rate=0.01 if shape in LONG else 0.1)
    there = moved(kernels, *rollout)
    for found, wanted in zip(
        ops.gae(*there, 0.999, 0.99), references.gae(*rollout, 0.999, 0.99), strict=True
    ):
        assert found.device == kernels.device
        assert_close(found.cpu(), wanted, TOLERANCE[dtype])
    for dones, ends in ((there[3], rollout[3]), (None, np.zeros(shape))):
        wanted = references.discounted_sums(rollout[0], 0.99, ends)
        assert_close(ops.discount_cumsum(there[0], 0.99, dones).cpu(), wanted, TOLERANCE[dtype])


@pytest.mark.parametrize("steps", [20, 600])
def test_nan_stays_on_its_side_of_an_episodes_end(kernels, steps):
    x, dones = torch.ones(steps, 2), torch.zeros(steps, 2, dtype=torch.bool)
    x[-3], dones[10, 0] = math.nan, True
    sums = ops.discount_cumsum(*moved(kernels, x, 1.0, dones)).cpu()
    assert sums[:11, 0].tolist() == list(range(11, 0, -1))
    assert sums[11:-2, 0].isnan().all() and sums[:-2, 1].isnan().all() and sums[-2, 1] == 2


def test_scans_of_any_layout_into_out_and_backwards(kernels):
    rng, rollout = np.random.default_rng(0), cases.rollout((9, 5), torch.float64)
    there, wanted = moved(kernels, *rollout), references.gae(*rollout, 0.99, 0.95)
    for _ in range(8):
        out = [cases.disguised(torch.empty_like(there[0]), rng) for _ in range(2)]
        ops.gae(*(cases.disguised(x, rng) for x in there), out=out)
        assert_close(torch.stack(out).cpu(), np.array(wanted), 1e-12)
    leaves = [x.requires_grad_() for x in there[:3]]
    assert torch.autograd.gradcheck(lambda *x: ops.gae(*x, *there[3:]), leaves, fast_mode=True)
    assert ops.gae(*(x[:0].detach() for x in there))[0].shape == (0, 5)


def losses(gpu, outputs, recorded, masks=None, **options):
    """The loss, the statistics and the gradients, from the op and from the reference."""
    gaussian = len(outputs) == 3
    leaves = [x.requires_grad_() for x in moved(gpu, *outputs)]
    keywords = dict(zip(options, moved(gpu, *options.values()), strict=True))
    op = ops.ppo_loss_gaussian if gaussian else ops.ppo_loss_categorical
    loss, stats = op(*leaves, *moved(gpu, *recorded), action_masks=moved(gpu, masks)[0], **keywords)
    found = [x.cpu() for x in (loss, *stats.values(), *torch.autograd.grad(loss, leaves))]

    precise = [widened(x).requires_grad_() for x in outputs]
    policy = references.distribution(precise[0], precise[1] if gaussian else None, masks)
    options = {name: widened(value) for name, value in options.items()}
    loss, stats = references.ppo_loss(policy, precise[-1], *map(widened, recorded), **options)
    return found, [loss, *stats.values(), *torch.autograd.grad(loss, precise)]


@DTYPES
@pytest.mark.parametrize("kind", ["categorical", "masked", "gaussian", "gaussian by row"])
@pytest.mark.parametrize(("rows", "size"), [(1, 1), (2, 3), (33, 18), (257, 4), (1000, 2)])
def test_losses_match_float64(kernels, kind, rows, size, dtype):
    masks = None
    if kind == "masked":
        masks = (torch.rand(rows, size) < 0.5).index_fill(1, torch.tensor(size // 2), True)
    shape = {"gaussian": "gaussian" in kind, "shared_log_std": kind == "gaussian"}
    outputs, recorded = cases.minibatch(rows, size, dtype=dtype, masks=masks, **shape)
    weights = (torch.rand(rows, dtype=dtype) * (torch.rand(rows) < 0.7)).index_fill(
        0, torch.tensor(0), 1
    )
    clipped = {"old_values": torch.randn(rows, dtype=dtype), "clip_range_vf": 0.5}
    for options in ({}, {"normalize_advantage": False}, {"weights": weights, **clipped}):
        results = losses(kernels, outputs, recorded, masks, ent_coef=0.1, **options)
        for found, wanted in zip(*results, strict=True):
            assert_close(
                found, wanted, TOLERANCE[dtype], least_scale=0.1 if found.ndim == 0 else 1e-3
            )


def test_more_rows_than_threads_give_the_same_bits_in_any_order(kernels):
    outputs, recorded = cases.minibatch(256 * 256 + 77, 2, gaussian=False)
    recorded[2] += 1e4
    found, wanted = losses(kernels, outputs, recorded)
    for one, other in zip(found, wanted, strict=True):
        assert_close(one, other, 2e-5, least_scale=0.1 if one.ndim == 0 else 1e-6)
    if controls := getattr(kernels.module, "controls", None):
        controls.set_reversed(False)
    assert all(map(torch.equal, found, losses(kernels, outputs, recorded)[0]))


@pytest.mark.parametrize("dims", [0, 2])
def test_the_parts_of_an_action_and_of_a_value_add_up(gpu, dims):
    rows, counts, wide = 70, [3, 1, 5], {"dtype": torch.float64}
    shapes = {"policy": 9 + dims, "log_std": dims, "values": 4}
    leaves = [torch.randn(rows, n, **wide).requires_grad_() if n else None for n in shapes.values()]
    policy = references.Product(*leaves[:2], counts)
    actions, (noise, advantages), targets = (
        policy.sample(),
        torch.randn(2, rows, **wide),
        torch.randn(2, rows, 4, **wide),
    )
    recorded = (actions, policy.log_prob(actions).detach() + noise / 3, advantages, targets[0])
    options = {"ent_coef": 0.1, "old_values": targets[1], "clip_range_vf": 0.9}
    loss, _ = references.ppo_loss(policy, leaves[2], *recorded, **options)

    tensors = [
        None if x is None else x.detach().to(gpu.device) for x in (*leaves, *recorded, targets[1])
    ]
    found, _, gradients = PPO_LOSS(gpu, (*tensors, None, None, 0.2, 0.9, 0.5, 0.1, True), counts, 4)
    assert_close(found.cpu(), loss, 1e-11)
    for leaf, gradient in zip(leaves, gradients, strict=True):
        if leaf is not None:
            assert_close(
                gradient.cpu(), torch.autograd.grad(loss, leaf, retain_graph=True)[0], 1e-11
            )


@pytest.mark.parametrize("fault", ["class", "mask", "negative weight", "infinite weight"])
def test_values_that_the_cpu_refuses_make_the_loss_nan(kernels, fault):
    outputs, recorded = cases.minibatch(40, 3, gaussian=False)
    masks, weights = torch.ones(40, 3, dtype=torch.bool), torch.ones(40)
    if fault == "class":
        recorded[0][7] = 2**40
    masks[7] = fault != "mask"
    weights[7] = {"negative weight": -1, "infinite weight": math.inf}.get(fault, 1)

    def loss():
        *tensors, own_masks, own_weights = moved(kernels, *outputs, *recorded, masks, weights)
        return ops.ppo_loss_categorical(*tensors, action_masks=own_masks, weights=own_weights)[0]

    assert loss().isnan()
    weights[7], outputs[0][7], recorded[2][7] = 0, math.nan, math.nan
    assert loss().isfinite()
    weights.zero_()
    assert loss() == 0


def test_the_loss_has_a_second_derivative_and_scales_its_first(kernels):
    outputs, recorded = cases.minibatch(6, 2, gaussian=True, dtype=torch.float64)
    leaves, recorded = (
        [x.requires_grad_() for x in moved(kernels, *outputs)],
        moved(kernels, *recorded),
    )

    def loss(*outputs):
        return 3 * ops.ppo_loss_gaussian(*outputs, *recorded, ent_coef=0.1)[0]

    assert torch.autograd.gradcheck(loss, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, leaves, fast_mode=True)


def test_the_loss_takes_any_layout_and_refuses_what_does_not_fit(kernels):
    rng, (outputs, recorded) = np.random.default_rng(0), cases.minibatch(12, 3, gaussian=True)
    there = moved(kernels, *outputs, *recorded)
    wanted = ops.ppo_loss_gaussian(*there)[0]
    for _ in range(5):
        assert ops.ppo_loss_gaussian(*(cases.disguised(x, rng) for x in there))[0] == wanted
    stacked = [x if x.shape == (3,) else x.unflatten(0, (3, 4)) for x in there]
    assert ops.ppo_loss_gaussian(*stacked)[0] == wanted
    for index, wrong in ((1, None), (2, there[2][1:]), (3, there[3].double())):
        with pytest.raises(FastRLError):
            ops.ppo_loss_gaussian(*there[:index], wrong, *there[index + 1 :])
    with pytest.raises(FastRLError, match="actions must have shape"):
        ops.ppo_loss_categorical(there[0], there[2], there[3].long()[:, :1], *there[4:])


def test_ops_are_offered_to_torch(real_gpu):
    rollout = moved(real_gpu, *cases.rollout((9, 5)))
    torch.library.opcheck(torch.ops.fastrl.gae.default, rollout)
    compiled = torch.compile(ops.gae, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*rollout), ops.gae(*rollout)))


def test_ops_run_on_the_current_stream_and_never_wait(real_gpu):
    rollout, (outputs, recorded) = cases.rollout((64, 300)), cases.minibatch(300, 3, gaussian=False)
    there, batch = moved(real_gpu, *rollout), moved(real_gpu, *outputs, *recorded)
    wanted = ops.gae(*there)[0], ops.ppo_loss_categorical(*batch)[0]
    # A capture fails on a wait, an allocation outside torch, or a launch on another stream.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = ops.gae(*there)[0], ops.ppo_loss_categorical(*batch)[0]
    for tensor in found:
        tensor.zero_()
    graph.replay()
    assert all(map(torch.equal, found, wanted))


def test_indices_pass_two_to_the_31(real_gpu):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("it needs 20 GiB on the GPU")
    for width in (2**24 + 1, 2048):
        steps = 2**31 // width + 2
        sums = ops.discount_cumsum(torch.ones(steps, width, device=real_gpu.device), 1.0)
        assert sums[[0, -1], -1].tolist() == [steps, 1]
        del sums
