import math

import pytest
import torch

from fastrl import FastRLError
from fastrl._models.optim import StepRule
from fastrl._utils.extension import core

from support.adam_checks import DECISIONS, Stepper, check_against_float64
from support.references import assert_close


@pytest.mark.parametrize("size", [1, 7, 33, 40_001])
@pytest.mark.parametrize(("max_norm", "decay"), [(math.inf, 0), (0.5, 0.1)])
def test_matches_float64_adamw(isa, size, max_norm, decay):
    check_against_float64("cpu", size, 20, StepRule(0.01, max_norm, decay))


def test_matches_float64_rms_prop(isa):
    check_against_float64("cpu", 133, 20, StepRule(0.01), rms_prop_epsilon=1e-3)


@pytest.mark.parametrize("check", DECISIONS)
def test_the_decisions_around_a_step(isa, check):
    check("cpu")


def test_the_same_bits_on_any_thread_count():
    results, gradient = [], torch.randn(100_003)
    for threads in (1, 3):
        stepper = Stepper(torch.ones(100_003), StepRule(0.01, 0.5), threads=threads)
        stepper.gradients.copy_(gradient)
        stepper.step()
        results.append((stepper.metrics(), stepper.parameters.tolist()))
    assert results[0] == results[1]


def test_moments_of_dead_units_reach_zero_rather_than_denormals(isa):
    stepper = Stepper(torch.ones(19), StepRule(0.01))
    for _ in range(900):
        stepper.step()
        stepper.gradients.zero_()
    assert (stepper.adam.means == 0).all()


def test_messages_add_up_to_the_mean_over_all_samples():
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
