"""The first-use check of the fused network: its kernels against torch's layers on the CPU."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from fastrl._buffers.rollout import CPU, Batch, RolloutBuffer
from fastrl._models.distributions import Distribution
from fastrl._models.inputs import InputSpec
from fastrl._models.losses.ppo import PpoLoss
from fastrl._models.modules.actor_critic import ActorCritic, CustomModules
from fastrl._models.modules.mlp import Mlp
from fastrl._models.networks.base import UpdatePlan
from fastrl._models.networks.fused import FusedNetwork
from fastrl._models.optim import Adam, StepRule
from fastrl.ops import reference
from fastrl.ops._device import Gpu, require_close
from fastrl.ops._graph import GraphRecorder
from fastrl.ops._sample import SAMPLE

# The hidden layer is wide enough for the kernels' register tiles, and the rows take three tiles.
_HIDDEN, _ROWS = 28, 150
_NOISE = (2**63 + 5, 3, 7)
_COEFFICIENTS: dict[str, Any] = {
    "clip_range": 0.2,
    "vf_coef": 0.5,
    "ent_coef": 0.1,
    "normalize_advantage": True,
}


def example_network(gpu: Gpu, inputs: int, distribution: Distribution) -> FusedNetwork:
    """A small actor and critic with random weights."""
    rng = np.random.default_rng(0)
    actor, critic = (
        Mlp((inputs, _HIDDEN, _HIDDEN, outputs), "tanh", 1.0, rng, orthogonal=False)
        for outputs in (distribution.size, 1)
    )
    log_std = nn.Parameter(torch.zeros(distribution.size)) if distribution.gaussian else None
    module = ActorCritic(inputs, CustomModules(None, actor, critic), log_std=log_std)
    heads, input_spec = distribution.head_sizes | {"value": 1}, InputSpec(inputs, slice(0, inputs))
    return FusedNetwork(module, heads, input_spec, GraphRecorder(None, gpu.device), gpu)


def check_fused_network(gpu: Gpu) -> None:
    for distribution in (Distribution(3, gaussian=False), Distribution(2, gaussian=True)):
        _check(gpu, distribution)


def _check(gpu: Gpu, distribution: Distribution) -> None:
    network, rng = example_network(gpu, 5, distribution), np.random.default_rng(0)
    module = copy.deepcopy(network.module).to(CPU)
    observations = torch.from_numpy(rng.standard_normal((_ROWS, 5), np.float32))
    advantages, returns = torch.from_numpy(rng.standard_normal((2, _ROWS), np.float32))
    outputs = module(observations, network.head_sizes)
    found = network.forward(observations, outputs)
    require_close(list(found.values()), list(outputs.values()))

    fields = {"observations": ((5,), torch.float32), **distribution.fields}
    fields |= dict.fromkeys(("advantages", "returns"), ((), torch.float32))
    buffer = RolloutBuffer(1, _ROWS, fields, device=gpu.device)
    buffer.record(0, observations=observations, advantages=advantages, returns=returns)
    drawn = [buffer["actions"][0], buffer["log_probs"][0]]
    network.act(buffer["observations"][0], _NOISE, *drawn)
    actions, log_probs = (torch.empty_like(tensor, device=CPU) for tensor in drawn)
    SAMPLE.reference(found["policy"], found.get("log_std"), _NOISE, actions, log_probs)
    require_close(drawn, [actions, log_probs])

    # After one step from rest, Adam's first moment is a tenth of the gradient.
    optimizer = Adam(network.parameters, network.gradients, 1)
    loss = PpoLoss(distribution=distribution, **_COEFFICIENTS)
    plan = UpdatePlan(loss, Batch(buffer, torch.arange(_ROWS, device=gpu.device)), None, 1)
    optimizer.begin(StepRule(0.0, math.inf))
    network.run_fused_update(plan, optimizer, 0, 0)
    loss_of: Callable[..., Any] = reference.ppo_loss_categorical
    if distribution.gaussian:
        loss_of = reference.ppo_loss_gaussian
    heads = [outputs[head] for head in distribution.heads]
    recorded = (actions, log_probs, advantages, returns)
    expected = loss_of(*heads, outputs["value"][:, 0], *recorded, **_COEFFICIENTS)[0]
    gradients = torch.autograd.grad(expected, list(module.parameters()))
    require_close(10 * optimizer.means, torch.cat([gradient.flatten() for gradient in gradients]))
