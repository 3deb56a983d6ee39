import numpy as np
import pytest
import torch

from fastrl import RolloutBuffer
from fastrl._models.losses.base import Loss
from fastrl._models.losses.value import ValueLoss

from support import cases, references
from support.networks import assert_gradients, float64_weights, random_policy


class ThroughAutograd(ValueLoss):
    """Only its torch expression, as a new loss would have."""

    compile, gradients = Loss.compile, Loss.gradients


@pytest.mark.parametrize("kind", [ValueLoss, ThroughAutograd])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_it_matches_float64_autograd(isa, backend, kind):
    rng = np.random.default_rng(0)
    for _ in range(8):
        components, count = int(rng.choice([1, 3])), int(rng.choice([*cases.ODD_SIZES, 350]))
        policy, activation = random_policy(rng, net_backend=backend, rewards=components)
        network, clip_range = policy.actor, [None, 0.4][rng.integers(2)]
        shapes = dict.fromkeys(("returns", "values"), policy.task_spec.value_shape)
        shapes["observations"] = (policy.layout.size,)
        buffer = RolloutBuffer(400, 1, {name: (s, torch.float32) for name, s in shapes.items()})
        for name in shapes:
            buffer[name].normal_()
        loss, order = kind(0.7, clip_range), torch.randperm(400)
        network.gradients.fill_(torch.nan)
        stats = network.bind_loss(loss, buffer, order)(5, 5 + count)
        measured = network.bind_loss(loss, buffer, order, differentiate=False)(5, 5 + count)

        returns, old_values, observations = (
            buffer[name][order[5 : 5 + count], 0].double().view(count, -1) for name in shapes
        )
        weights, inputs = float64_weights(network), observations[:, policy.layout.features]
        values = references.mlp_outputs(weights, inputs, activation)["value"]
        if clip_range is not None:
            values = torch.clamp(values, old_values - clip_range, old_values + clip_range)
        error = ((values - returns) ** 2).mean()
        assert_gradients(network, 0.7 * error, weights)
        for found in (stats, measured):
            assert found == pytest.approx([0.7 * error.item(), error.item()], rel=1e-4)
