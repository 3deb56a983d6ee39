"""The steps between Q-learning's networks against float64 autograd. For any device."""

import torch

from fastrl._utils.extension import core
from fastrl.ops._graph import GraphRecorder
from fastrl.ops._scan import weighted_cumsum
from fastrl.ops._td import (
    bind_greedy_targets,
    bind_tanh_gaussian,
    bind_td_targets,
    bind_truncated_targets,
)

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


def check_quantile_targets(rng, device="cpu"):
    rows = int(rng.choice(cases.ODD_SIZES))
    quantiles, actions, critics = (int(n) for n in rng.integers(1, 7, 3))
    rewards, discounts = torch.randn(rows), torch.rand(rows) * (torch.rand(rows) < 0.8)
    no_graphs = GraphRecorder(None, torch.device(device))

    def computed(bind, width, *tensors):
        out = torch.zeros(rows, width, device=device)
        bind(*(x.to(device) for x in (rewards, discounts, *tensors)), out=out, graphs=no_graphs)()
        return out.cpu()

    def targets(next_values):
        return rewards[:, None] + discounts[:, None] * next_values.double()

    is_legal, values = torch.rand(rows, actions) < 0.6, torch.randn(rows, quantiles, actions)
    q = torch.where(is_legal, torch.randn(rows, actions), -torch.inf)
    best = values[torch.arange(rows), :, q.argmax(1)] * is_legal.any(1, keepdim=True)
    assert_close(
        computed(bind_greedy_targets, quantiles, q, values.flatten(1)), targets(best), 1e-6
    )

    values, log_probs = torch.randn(critics, rows, quantiles).round(decimals=1), torch.randn(rows)
    kept = int(rng.integers(1, critics * quantiles + 1))
    smallest = torch.cat(list(values), 1).topk(kept, largest=False).values
    found = computed(bind_truncated_targets, kept, values, log_probs, torch.tensor([0.3]).log())
    assert_close(found.sort(1).values, targets(smallest - 0.3 * log_probs[:, None]), 1e-6)
