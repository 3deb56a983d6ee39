"""PPO's loss and its gradient through autograd, against torch.compile, on one thread.

With --device cuda: against eager torch on the GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import torch
import torch_ppo
from torch import Tensor

from fastrl import ops

ACTIONS = 4
BARS = {64: 2, 16384: 5}
GPU_BARS = {64: 3, 16384: 3, 262144: 3}


def make_batch(rows: int, device: str, *, gaussian: bool) -> tuple[list[Tensor], list[Tensor]]:
    """The network's outputs, and the recorded fields of a policy that was a little different."""
    policy, values = torch.randn(rows, ACTIONS), torch.randn(rows)
    if gaussian:
        outputs = [policy, 0.1 * torch.randn(ACTIONS), values]
        actions = policy + torch.randn(rows, ACTIONS)
        log_probs = torch_ppo.gaussian_log_probs(policy, outputs[1], actions)
    else:
        outputs, actions = [policy, values], torch.randint(ACTIONS, (rows,))
        log_probs = policy.log_softmax(1)[range(rows), actions]
    recorded = [actions, log_probs + 0.1 * torch.randn(rows), torch.randn(rows), torch.randn(rows)]
    return [x.to(device).requires_grad_() for x in outputs], [x.to(device) for x in recorded]


def differentiate(
    loss_function: Callable[..., Any], outputs: list[Tensor], recorded: list[Tensor]
) -> tuple[Tensor, ...]:
    loss, _ = loss_function(*outputs, *recorded)
    return loss, *torch.autograd.grad(loss, outputs)


class NoWork(torch.autograd.Function):
    """An empty custom op. It measures autograd's overhead, a lower bound for any kernel."""

    @staticmethod
    def forward(ctx: Any, gradients: tuple[Tensor, ...], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients


def compare(kind: str, rows: int, device: str) -> None:
    outputs, recorded = make_batch(rows, device, gaussian=kind == "gaussian")
    plain = getattr(torch_ppo, kind)
    functions = {
        "fastrl": partial(getattr(ops, f"ppo_loss_{kind}"), ent_coef=torch_ppo.ENT_COEF),
        "eager torch": plain,
    }
    if device == "cpu":
        functions["torch.compile"] = torch.compile(plain, fullgraph=True, dynamic=False)
    contenders = {n: partial(differentiate, f, outputs, recorded) for n, f in functions.items()}
    precise = [x.double() if x.is_floating_point() else x for x in recorded]
    expected = differentiate(plain, [output.double() for output in outputs], precise)
    for name, work in contenders.items():
        for actual, wanted in zip(work(), expected, strict=True):
            harness.check(name, actual, wanted, 1e-4)
    zeros = tuple(torch.zeros_like(output) for output in outputs)
    contenders["(autograd alone)"] = lambda: torch.autograd.grad(
        NoWork.apply(zeros, *outputs), outputs
    )
    title = f"{kind}, {rows:,} rows of {ACTIONS} actions"
    bars = {"torch.compile": BARS[rows]} if device == "cpu" else {"eager torch": GPU_BARS[rows]}
    harness.report(title, harness.race(contenders, 15 if device == "cpu" else 7), bars)


def main() -> None:
    device = harness.asked_device(__doc__)
    harness.start("PPO loss, statistics and gradients, float32, one thread", device)
    for kind in ("categorical", "gaussian"):
        for rows in BARS if device == "cpu" else GPU_BARS:
            compare(kind, rows, device)


if __name__ == "__main__":
    main()
