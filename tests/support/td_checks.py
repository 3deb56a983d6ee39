"""The steps between Q-learning's networks against float64 autograd. For any device."""

import torch

from fastrl._utils.extension import core
from fastrl.ops._graph import GraphRecorder
from fastrl.ops._scan import weighted_cumsum
from fastrl.ops._td import bind_tanh_gaussian, bind_td_targets

from support import cases
from support.references import assert_close, squashed


def normals(key, step, *shape):
    noise = torch.empty(shape)
    core.draw_normals(noise, key, step)
    return noise.double()


def check_squashing(rng, device="cpu"):
    rows, size, critics = (
        int(rng.choice(cases.ODD_SIZES)),
        int(rng.integers(1, 6)),
        int(rng.integers(1, 4)),
    )
    stochastic, scale = bool(rng.integers(2)), float(rng.choice([1, 12]))
    outputs = {"policy": scale * torch.randn(rows, size)} | (
        {"log_std": scale * torch.randn(rows, size)} if stochastic else {}
    )
    values, slopes, log_alpha = (
        torch.randn(critics, rows),
        torch.randn(critics, rows, size),
        torch.tensor([-0.7]),
    )
    table, log_probs = (
        torch.full((rows, 2 + size), 7.0, device=device),
        torch.zeros(rows, device=device),
    )
    gradients = {head: torch.zeros(rows, size, device=device) for head in outputs}
    no_graphs = GraphRecorder(None, torch.device(device))
    alpha = log_alpha.to(device) if stochastic else None
    squash = bind_tanh_gaussian(
        {head: x.to(device) for head, x in outputs.items()}, table, log_probs, 5, no_graphs
    )
    squash.bind_loss(
        values.to(device), slopes.to(device), alpha, gradients["policy"], gradients.get("log_std")
    )

    leaves = {head: x.double().requires_grad_() for head, x in outputs.items()}
    if not stochastic:
        squash.draw(8, 0.4, 0.3)
        smoothed = leaves["policy"].tanh() + (0.4 * normals(5, 8, rows, size)).clip(-0.3, 0.3)
        assert_close(table[:, 2:].cpu(), smoothed.clip(-1, 1), 2e-6)
    assert squash.draw(9, 0, 0)
    stats = squash.differentiate()
    actions, log_prob = squashed(leaves, normals(5, 9, rows, size))
    assert_close(table[:, 2:].cpu(), actions, 1e-5)
    assert (table[:, :2] == 7).all() and table[:, 2:].abs().max() <= 1
    least = (values + (slopes * (actions - actions.detach())).sum(2)).amin(0)
    bonus = -log_alpha.exp() * log_prob
    loss = -(least + bonus).mean()
    assert_close(
        torch.as_tensor(stats).cpu(), torch.stack([loss, least.mean(), -log_prob.mean()]), 1e-5
    )
    for head, wanted in zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True):
        assert_close(gradients[head].cpu(), wanted, 3e-5, 0.1 / rows)

    rewards, discounts, returns = torch.randn(3, rows, device=device)
    bind_td_targets(
        rewards,
        discounts,
        values.to(device),
        None if alpha is None else log_probs,
        alpha,
        out=returns,
        graphs=no_graphs,
    )()
    assert_close(returns.cpu(), rewards.cpu() + discounts.cpu() * (least + bonus), 1e-5)


def check_weighted_cumsum(rng, device="cpu"):
    shape = int(rng.choice([1, 7, 20, 150])), int(rng.choice(cases.ODD_SIZES))
    terms, factors = torch.randn(shape), torch.rand(shape) * (torch.rand(shape) < 0.9)
    expected = [
        (
            terms[t:].double()
            * torch.cat([torch.ones(1, shape[1]), factors[t:-1]]).double().cumprod(0)
        ).sum(0)
        for t in range(shape[0])
    ]
    assert_close(
        weighted_cumsum(terms.to(device), factors.to(device)).cpu(), torch.stack(expected), 1e-5
    )
