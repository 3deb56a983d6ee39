import numpy as np
import pytest
import torch

from support import cases, references
from support.networks import float64_weights, make_policy, random_policy
from support.references import assert_close


def check_against_the_kl_hessian(rng, backend):
    policy, activation = random_policy(
        rng, net_backend=backend, normalize_obs=bool(rng.integers(2))
    )
    if scaler := policy.preprocessor.obs_groups.scalers.get("obs_normalizer"):
        scaler.update(torch.randn(50, policy.layout.size) + 0.5)
    network, inputs = policy.actor, torch.randn(400, policy.layout.size)
    rows = torch.randperm(400)[: int(rng.choice([*cases.ODD_SIZES, 350]))]
    multiply = network.bind_fisher(policy.distribution, inputs, rows)
    weights, scaled = float64_weights(network), policy.actor.input_spec.inputs(inputs[rows])
    for _ in range(2):
        vector = torch.randn_like(network.parameters)
        network.forward(inputs, network.head_sizes)  # It shares the workspace.
        network.gradients.fill_(torch.nan)
        multiply(vector)
        expected = references.kl_hessian_product(weights, scaled, vector, activation)
        assert_close(network.gradients, expected, 5e-5, 0.1)


def test_the_native_product_is_the_kl_hessian_times_the_vector(isa):
    rng = np.random.default_rng(0)
    for _ in range(25):
        check_against_the_kl_hessian(rng, "native")


def test_the_torch_product_is_too():
    rng = np.random.default_rng(1)
    for _ in range(25):
        check_against_the_kl_hessian(rng, "torch")


@pytest.mark.parametrize("gaussian", [False, True])
def test_in_float64_the_metric_gives_that_product_to_rounding(gaussian):
    policy = make_policy(gaussian=gaussian, net_arch=(6,), std_mode="state_dependent")
    weights, inputs = float64_weights(policy.actor), torch.randn(9, 5, dtype=torch.float64)
    vector = torch.randn(len(policy.actor.parameters), dtype=torch.float64)

    def heads(weights):
        outputs = references.mlp_outputs(weights, inputs, "tanh")
        return {head: outputs[head] for head in policy.distribution.heads}

    point, changes = torch.func.jvp(
        heads, (references.frozen(weights),), (policy.actor.by_name(vector),)
    )
    seeds = policy.distribution.fisher_product(point, changes)
    product = references.flat_gradient(
        sum((heads(weights)[h] * seeds[h]).sum() / 9 for h in seeds), weights
    )
    assert_close(product, references.kl_hessian_product(weights, inputs, vector), 1e-12)


def test_the_same_bits_on_any_thread_count():
    products, inputs = [], torch.randn(1000, 5)
    for threads in (1, 3):
        policy = make_policy(threads=threads)
        multiply = policy.actor.bind_fisher(policy.distribution, inputs, torch.arange(1000))
        multiply(policy.actor.parameters.clone())
        products.append(policy.actor.gradients.tolist())
    assert products[0] == products[1]
