import numpy as np
import pytest
import torch

from fastrl import FastRLError, ops
from fastrl.ops import reference

from support import cases, references
from support.references import assert_close

both = pytest.mark.parametrize("impl", [ops, reference], ids=["kernel", "reference"])
kinds = pytest.mark.parametrize("gaussian", [False, True], ids=["categorical", "gaussian"])


def run(impl, outputs, recorded, **options):
    function = impl.ppo_loss_gaussian if len(outputs) == 3 else impl.ppo_loss_categorical
    leaves = [output.detach().requires_grad_() for output in outputs]
    loss, stats = function(*leaves, *recorded, **options)
    return loss, stats, torch.autograd.grad(loss, leaves)


def run_float64(outputs, recorded, action_masks=None, **options):
    leaves = [cases.widened(output).requires_grad_() for output in outputs]
    policy = references.distribution(*leaves[:-1], masks=action_masks)
    options = {name: cases.widened(value) for name, value in options.items()}
    loss, stats = references.ppo_loss(policy, leaves[-1], *map(cases.widened, recorded), **options)
    return loss, stats, torch.autograd.grad(loss, leaves)


def assert_same_results(actual, expected, tolerance):
    assert actual[1].keys() == expected[1].keys()
    scalars = ([loss, *stats.values()] for loss, stats, _ in (actual, expected))
    assert_close(*map(torch.stack, scalars), tolerance)
    for gradient, wanted in zip(actual[2], expected[2], strict=True):
        assert_close(gradient, wanted, tolerance)


def check_random_case(impl, gaussian, dtype, rng):
    rows, size = int(rng.choice([*cases.ODD_SIZES, 2100])), int(rng.choice([1, 2, 3, 4, 5, 9, 18]))
    options = {"ent_coef": 0.03, "vf_coef": 0.7, "normalize_advantage": bool(rng.integers(2))}
    masks = None
    if not gaussian and rng.integers(2):
        masks = options["action_masks"] = torch.rand(rows, size) < 0.6
        masks[range(rows), torch.randint(size, (rows,))] = True
    outputs, recorded = cases.minibatch(
        rows, size, gaussian=gaussian, dtype=dtype, masks=masks, shared_log_std=rng.integers(2)
    )
    if rng.integers(2):
        options |= {"old_values": torch.randn(rows, dtype=dtype), "clip_range_vf": 0.5}
    if rng.integers(2):
        options["weights"] = (0.5 + torch.rand(rows, dtype=dtype)) * (torch.arange(rows) % 3 != 1)
    expected = run_float64(outputs, recorded, **options)
    if rng.integers(2):
        outputs, recorded = ([cases.disguised(t, rng) for t in ts] for ts in (outputs, recorded))
    assert_same_results(
        run(impl, outputs, recorded, **options), expected, 2 * cases.TOLERANCE[dtype]
    )


@kinds
@pytest.mark.parametrize("dtype", cases.TOLERANCE)
def test_kernels_match_float64_autograd(isa, gaussian, dtype):
    rng = np.random.default_rng(0)
    for _ in range(50):
        check_random_case(ops, gaussian, dtype, rng)


@kinds
@pytest.mark.parametrize("dtype", cases.TOLERANCE)
def test_the_references_match_float64_autograd(gaussian, dtype):
    rng = np.random.default_rng(1)
    for _ in range(30):
        check_random_case(reference, gaussian, dtype, rng)


@kinds
def test_the_same_bits_on_any_thread_count(gaussian):
    batch = cases.minibatch(9001, 3, gaussian=gaussian)
    torch.set_num_threads(1)
    one = run(ops, *batch)
    torch.set_num_threads(3)
    assert_same_results(run(ops, *batch), one, 0)


@both
@kinds
def test_samples_of_weight_zero_may_hold_anything(impl, gaussian):
    outputs, recorded = cases.minibatch(20, 3, gaussian=gaussian, shared_log_std=False)
    expected = run_float64([t[5:] for t in outputs], [t[5:] for t in recorded], ent_coef=0.1)
    for tensor in (*outputs, *recorded):
        tensor[:5] = torch.nan if tensor.is_floating_point() else 99
    loss, stats, gradients = run(
        impl, outputs, recorded, ent_coef=0.1, weights=torch.arange(20) >= 5
    )
    assert_same_results((loss, stats, [g[5:] for g in gradients]), expected, 2e-5)
    assert all((g[:5] == 0).all() for g in gradients)
    loss, _, gradients = run(impl, outputs, recorded, weights=torch.zeros(20))
    assert loss == 0 and all((g == 0).all() for g in gradients)


@both
@pytest.mark.parametrize("constant", [0.0, 0.1, 1e6])
def test_constant_advantages_give_no_policy_gradient(impl, constant):
    outputs, recorded = cases.minibatch(77, 3, gaussian=False)
    recorded[2].fill_(constant)
    assert (run(impl, outputs, recorded)[2][0] == 0).all()


@both
def test_advantages_with_a_large_offset_keep_their_standard_deviation(impl):
    outputs, recorded = cases.minibatch(300, 3, gaussian=False)
    recorded[2] += 1e5
    assert_same_results(run(impl, outputs, recorded), run_float64(outputs, recorded), 2e-5)


def test_extreme_and_impossible_logits(isa):
    outputs, recorded = cases.minibatch(40, 5, gaussian=False)
    logits = outputs[0] = 300 * outputs[0] + 1000
    recorded[:2] = logits.argmax(1), logits.log_softmax(1).amax(1) - 0.1
    masks = torch.ones(40, 5, dtype=torch.bool).scatter(1, logits.argmin(1, keepdim=True), False)
    expected = run_float64(outputs, recorded, ent_coef=0.1, action_masks=masks)
    logits[~masks] = -torch.inf
    for impl in (ops, reference):
        assert_same_results(run(impl, outputs, recorded, ent_coef=0.1), expected, 2e-5)


@kinds
def test_nan_in_any_input_reaches_the_loss_and_a_gradient(isa, gaussian):
    for index in range(6 + gaussian):
        outputs, recorded = cases.minibatch(20, 3, gaussian=gaussian)
        if (tensor := [*outputs, *recorded][index]).is_floating_point():
            tensor.view(-1)[1] = torch.nan
            loss, _, gradients = run(ops, outputs, recorded)
            assert loss.isnan() and any(g.isnan().any() for g in gradients)


@both
def test_an_unchanged_masked_policy_has_ratio_one(impl):
    masks = torch.tensor([[True, False, True]] * 10)
    outputs, recorded = cases.minibatch(10, 3, gaussian=False, masks=masks)
    recorded[1] = references.distribution(outputs[0], masks=masks).log_prob(recorded[0])
    _, stats, gradients = run(impl, outputs, recorded, action_masks=masks.float(), ent_coef=0.1)
    assert abs(stats["approx_kl"]) < 1e-12 and stats["clip_fraction"] == 0
    assert (gradients[0][:, 1] == 0).all()


@both
@kinds
def test_time_major_batches_equal_flat_ones(impl, gaussian):
    outputs, recorded = cases.minibatch(12, 4, gaussian=gaussian)
    shaped = [
        [t.unflatten(0, (3, 4)) if len(t) == 12 else t[None] for t in ts]
        for ts in (outputs, recorded)
    ]
    loss, stats, gradients = run(impl, *shaped)
    flat = [
        gradient.reshape(output.shape) for gradient, output in zip(gradients, outputs, strict=True)
    ]
    assert_same_results((loss, stats, flat), run(impl, outputs, recorded), 1e-6)


@both
def test_gradients_scale_with_the_loss_and_skip_recorded_fields(impl):
    (logits, values), recorded = cases.minibatch(9, 3, gaussian=False)
    wanted = run(impl, [logits, values], recorded)[2][0]
    for tensor in (logits, *recorded[1:]):
        tensor.requires_grad_()
    loss, stats = impl.ppo_loss_categorical(logits, values, *recorded)
    for factor in (1, 1, -5):
        (factor * loss).backward(retain_graph=True)
    assert_close(logits.grad, -3 * wanted, 1e-6)
    assert all(tensor.grad is None for tensor in recorded)
    assert not any(value.requires_grad for value in stats.values())


def test_a_second_derivative_is_refused_rather_than_wrong():
    (logits, values), recorded = cases.minibatch(9, 3, gaussian=False)
    loss, _ = ops.ppo_loss_categorical(logits.requires_grad_(), values, *recorded)
    with pytest.raises(FastRLError, match="no second derivative"):
        torch.autograd.grad(loss, logits, create_graph=True)


@pytest.mark.parametrize("target", [torch.bfloat16, "meta"])
def test_what_has_no_kernel_falls_back_to_the_reference(target):
    outputs, recorded = ([t.to(target) for t in ts] for ts in cases.minibatch(9, 3, gaussian=True))
    loss, _, gradients = run(ops, outputs, recorded)
    assert (loss.dtype, loss.device) == (outputs[0].dtype, outputs[0].device)
    assert gradients[1].shape == (3,)


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": torch.zeros(4, 1)}, r"values must have shape \[4\], not \[4, 1\]"),
        ({"returns": torch.zeros(4).double()}, "returns is torch.float64"),
        ({"returns": None}, "returns must be a torch.Tensor"),
        ({"values": None}, "values must be a torch.Tensor"),
        ({"logits": None}, "logits must be a torch.Tensor"),
        ({"advantages": torch.zeros(4, device="meta")}, "advantages is on meta"),
        ({"logits": torch.zeros(4)}, r"logits must be \[samples, actions\]"),
        ({"logits": torch.zeros(4, 0)}, "not empty"),
        ({"actions": torch.zeros(4)}, "actions must have an integer dtype"),
        ({"actions": torch.tensor([0, 1, 3, 0])}, r"actions\[2\] is"),
        ({"actions": torch.tensor([0, -1, 0, 0]).int()}, r"actions\[1\] is"),
        ({"actions": torch.tensor([2**32, 0, 0, 0])}, r"actions\[0\] is"),
        ({"action_masks": torch.zeros(4, 3).bool()}, r"action_masks\[0\] allows no action"),
        ({"action_masks": torch.eye(3)[[0, 0, 0, 1]]}, r"actions\[3\] .* action_masks forbids"),
        ({"action_masks": torch.ones(4, 2)}, "action_masks must have shape"),
        ({"weights": torch.tensor([1, -1.0, 1, 1])}, r"weights\[1\].* not negative"),
        ({"clip_range": -0.1}, "clip_range must be a number"),
        ({"ent_coef": float("nan")}, "ent_coef must be a number"),
        ({"clip_range_vf": 0.2}, "clip_range_vf needs old_values"),
    ],
)
def test_bad_arguments_are_named(impl, change, message):
    arguments = dict.fromkeys(("values", "old_log_probs", "advantages", "returns"), torch.zeros(4))
    arguments |= {"logits": torch.zeros(4, 3), "actions": torch.zeros(4, dtype=torch.int64)}
    with pytest.raises(FastRLError, match=message):
        impl.ppo_loss_categorical(**{**arguments, **change})
