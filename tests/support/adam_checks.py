"""The decisions around Adam's steps. For any device."""

import math

import pytest
import torch

from fastrl import FastRLError
from fastrl._models.optim import Adam, StepRule, as_stats

from support.references import assert_close

STAT_NAMES = ("loss", "policy_loss", "value_loss", "entropy", "approx_kl")
# The learning rate, a minibatch's KL, and the rate that follows for a desired KL of 2^-7.
ADAPTIVE_RULE = [
    (3e-4, 0.016, 2e-4),
    (3e-4, 2**-6, 3e-4),
    (3e-4, 2**-8, 3e-4),
    (3e-4, 0.003, 4.5e-4),
    (1.2e-6, 1, 1e-6),
    (9e-3, 0, 1e-2),
]


class Stepper:
    def __init__(self, start, rule, device="cpu", threads=2, **options):
        self.parameters = start.to(device, copy=True)
        self.gradients = torch.ones_like(self.parameters)
        self.adam = Adam(self.parameters, self.gradients, threads, **options)
        self.adam.begin(rule)

    def step(self, kl=0.0, ends_epoch=False):
        self.adam.step(as_stats(self.gradients.new_tensor([0, 0, 0, 0, kl])), ends_epoch)

    def metrics(self):
        return self.adam.metrics(STAT_NAMES)()


def check_against_float64(device, size, steps, rule, rms_prop_epsilon=None):
    start, norms = torch.randn(size), []
    expected = start.double().requires_grad_()
    torch_optimizer = torch.optim.AdamW([expected], 0.01, eps=1e-5, weight_decay=rule.weight_decay)
    if rms_prop_epsilon:
        torch_optimizer = torch.optim.RMSprop([expected], 0.01, alpha=0.99, eps=rms_prop_epsilon)
    stepper = Stepper(start, rule, device, rms_prop_epsilon=rms_prop_epsilon)
    for step in range(steps):
        expected.grad = stepper.gradients.normal_(std=10.0 ** -(step % 5)).cpu().double()
        norms.append(torch.nn.utils.clip_grad_norm_(expected, rule.max_grad_norm).item())
        torch_optimizer.step()
        stepper.step()
        assert stepper.metrics()["grad_norm"] == pytest.approx(sum(norms) / len(norms), rel=1e-9)
    assert_close(stepper.parameters.cpu() - start, expected - start, 1e-4)


def check_the_adaptive_rule(device):
    for start, kl, expected in ADAPTIVE_RULE:
        rule = StepRule(start, desired_kl=2**-7)
        at_once = Stepper(torch.zeros(3), rule, device)
        at_once.step(kl)
        # Adam's first step is as long as its learning rate.
        assert at_once.parameters.tolist() == pytest.approx([-expected] * 3, rel=1e-4)
        later = Stepper(torch.zeros(3), rule._replace(adapts_per_epoch=True), device)
        later.step(0)
        assert later.metrics()["learning_rate"] == start
        later.step(2 * kl, ends_epoch=True)
        rates = [stepper.metrics()["learning_rate"] for stepper in (at_once, later)]
        assert rates == pytest.approx([expected] * 2)


def check_the_kl_stop(device):
    stepper = Stepper(torch.zeros(3), StepRule(0.1, kl_limit=0.5), device)
    for kl in (0.25, 0.5, 0.75, 0):
        stepper.step(kl)
    metrics = stepper.metrics()
    assert (metrics["gradient_steps"], metrics["approx_kl"], stepper.adam.steps) == (2, 0.5, 2)
    assert stepper.parameters.tolist() == pytest.approx([-0.2] * 3, rel=1e-4)
    stepper.adam.begin(StepRule(0.1))
    stepper.step(9)
    assert (stepper.metrics()["gradient_steps"], stepper.adam.steps) == (1, 3)


def check_a_gradient_that_is_not_finite(device):
    """The CPU raises at the step. A GPU skips the steps from there, and raises when it is read."""
    for poison in (math.nan, math.inf):
        stepper = Stepper(torch.ones(50), StepRule(0.01), device)
        stepper.gradients[17] = poison
        with pytest.raises(FastRLError, match="diverged"):
            stepper.step()
            stepper.gradients[17] = 1
            stepper.step()
            stepper.metrics()
        adam = stepper.adam
        assert (stepper.parameters == 1).all() and (adam.means == 0).all() and adam.steps == 0


DECISIONS = [check_the_adaptive_rule, check_the_kl_stop, check_a_gradient_that_is_not_finite]
