import math

import pytest
import torch
from oracles import assert_close

from fastrl import FastRLError
from fastrl._models.optim import Adam
from fastrl._utils.extension import core


def make_adam(parameters, threads=2):
    gradients = torch.zeros_like(parameters)
    adam = Adam(parameters, gradients, threads)
    adam.learning_rate = 0.01
    return adam, gradients


@pytest.mark.parametrize("size", [1, 7, 33, 40_001])
@pytest.mark.parametrize(("max_norm", "decay"), [(math.inf, 0), (0.5, 0.1)])
def test_matches_float64_adamw(isa, size, max_norm, decay):
    parameters = torch.randn(size)
    start, expected = parameters.clone(), parameters.double().requires_grad_()
    oracle = torch.optim.AdamW([expected], 0.01, eps=1e-5, weight_decay=decay)
    adam, gradients = make_adam(parameters)
    adam.max_grad_norm, adam.weight_decay = max_norm, decay
    for step in range(20):
        expected.grad = gradients.normal_(std=10.0 ** (step % 5 - 4)).double()
        norm = torch.nn.utils.clip_grad_norm_(expected, max_norm)
        oracle.step()
        assert adam.step() == pytest.approx(norm.item(), rel=1e-9)
    assert_close(parameters - start, expected - start, 1e-4)


def test_matches_float64_rms_prop(isa):
    parameters, gradients = torch.randn(2, 133)
    start, expected = parameters.clone(), parameters.double().requires_grad_()
    oracle = torch.optim.RMSprop([expected], 0.01, alpha=0.99, eps=1e-3)
    optimizer = Adam(parameters, gradients, 1, rms_prop_epsilon=1e-3)
    optimizer.learning_rate = 0.01
    for step in range(20):
        expected.grad = gradients.normal_(std=10.0 ** (step % 5 - 4)).double()
        oracle.step()
        optimizer.step()
    assert_close(parameters - start, expected - start, 1e-4)


def test_the_same_bits_on_any_thread_count():
    results, gradient = [], torch.randn(100_003)
    for threads in (1, 3):
        parameters = torch.ones(100_003)
        adam, gradients = make_adam(parameters, threads)
        gradients.copy_(gradient)
        adam.max_grad_norm = 0.5
        results.append((adam.step(), parameters.tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(isa, poison):
    parameters = torch.ones(50)
    adam, gradients = make_adam(parameters)
    gradients.fill_(1)[17] = poison
    with pytest.raises(FastRLError, match="diverged"):
        adam.step()
    assert (parameters == 1).all() and (adam.means == 0).all() and adam.steps == 0


def test_moments_of_dead_units_reach_zero_rather_than_denormals(isa):
    adam, gradients = make_adam(torch.ones(19))
    gradients.fill_(1)
    for _ in range(900):
        adam.step()
        gradients.zero_()
    assert (adam.means == 0).all()


def test_messages_add_up_to_the_mean_over_all_rows():
    gradients, messages = torch.randn(2, 33), torch.zeros(2, 36)
    expected = (gradients[0].double() + 3 * gradients[1].double()) / 4
    first, second = map(core.GradientMean, gradients, messages)
    first.pack(1, [8, 0])
    second.pack(3, [0, 4])
    messages[0] += messages[1]
    assert first.unpack() == [2, 3]
    assert_close(gradients[0], expected, 1e-6)
    for wrong in (lambda: first.pack(1, [0]), lambda: core.GradientMean(*gradients)):
        with pytest.raises(FastRLError, match="the message"):
            wrong()
