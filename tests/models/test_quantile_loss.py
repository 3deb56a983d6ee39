"""The quantile loss and its TD targets, on each instruction set, against float64."""

import math

import numpy as np
import pytest
import torch

from fastrl._models.losses.quantile import QuantileLoss
from fastrl._utils.extension import core

from support.references import assert_close, quantile_losses
from support.td_checks import check_quantile_targets


def linear_network(inputs, parameters, gradients, threads):
    graph = core.Graph(inputs, parameters)
    head = graph.add_dense(core.INPUT, parameters.view(-1, inputs), None, "none")
    return core.Network(
        graph, {"value": head}, gradients, *[None] * 3, (inputs, 0, 0), None, threads
    )


@pytest.mark.parametrize(
    ("rows", "quantiles", "actions", "targets"),
    [(1, 1, 1, 1), (33, 1, 5, 1), (150, 7, 3, 7), (64, 25, 1, 46), (19, 2, 2, 131)],
)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_loss_and_its_gradient(rows, quantiles, actions, targets, is_weighted, isa):
    inputs, parameters = torch.randn(rows, 3), torch.randn(quantiles * actions * 3)
    fields = {"returns": 2 * torch.randn(rows, targets), "actions": torch.randint(actions, (rows,))}
    weights, td_errors = torch.ones(rows), None
    if is_weighted:
        fields["weights"], td_errors = weights.uniform_(), torch.zeros(rows)
    loss = QuantileLoss(quantiles, 0.7, has_actions=True, td_errors=td_errors)

    leaf = parameters.double().requires_grad_()
    outputs = inputs.double() @ leaf.view(-1, 3).T
    taken = outputs.view(rows, quantiles, actions)[torch.arange(rows), :, fields["actions"]]
    expected = 0.7 * (weights * quantile_losses(taken, fields["returns"].double())).mean()
    errors = fields["returns"].mean(1) - taken.mean(1)
    stats = torch.stack([expected, errors.square().mean(), taken.mean()])
    d_outputs, d_parameters = torch.autograd.grad(expected, [outputs, leaf])

    gradients = torch.zeros(2, len(parameters))
    for threads, found in enumerate(gradients, 1):
        network = linear_network(3, parameters, found, threads)
        compiled = loss.compile(network, inputs, torch.arange(rows), fields)
        assert_close(compiled.differentiate(0, rows), stats, 1e-5)
    assert_close(gradients[0], d_parameters, 1e-5)
    assert gradients[0].equal(gradients[1])
    if is_weighted:
        assert_close(td_errors, errors.abs(), 1e-5)
        td_errors.zero_()

    on_torch, torchs_stats = loss.gradients({"value": outputs.float()}, fields)
    assert_close(on_torch["value"], d_outputs, 1e-5)
    assert_close(torchs_stats, stats, 1e-5)
    if is_weighted:
        assert_close(td_errors, errors.abs(), 1e-5)


def test_without_a_huber_limit_one_quantile_gives_the_squared_error(isa):
    inputs, parameters, returns = torch.randn(20, 3), torch.randn(3), 9 * torch.randn(20)
    network = linear_network(3, parameters, gradients := torch.zeros(3), 1)
    loss = QuantileLoss(1, 2, huber_limit=math.inf)
    stats = loss.compile(network, inputs, torch.arange(20), {"returns": returns}).differentiate(
        0, 20
    )
    errors = inputs.double() @ parameters.double() - returns
    assert stats[0] == pytest.approx(float(errors.square().mean() / 2), rel=1e-5)
    assert_close(gradients, errors @ inputs.double() / 20, 1e-5)


def test_the_targets(isa):
    rng = np.random.default_rng(0)
    for _ in range(12):
        check_quantile_targets(rng)
