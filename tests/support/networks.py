"""Random networks and rollouts, for tests of the kernels."""

import torch
from gymnasium import spaces

from fastrl import RolloutBuffer
from fastrl._algos.common.advantages import TARGET_FIELDS
from fastrl._collect.base import collected_fields
from fastrl._config.ppo import PPOSettings
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._models.backend import choose_backend
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._models.policy import StateValuePolicy
from fastrl._models.preprocessing import workload_of

from support import cases, references
from support.references import assert_close


def make_policy(
    inputs=5, actions=3, gaussian=False, rewards=1, encoder=None, actor=None, **settings
):
    settings = PPOSettings(**{"threads": 2, **settings})
    action_space = spaces.Box(-1, 1, (actions,)) if gaussian else spaces.Discrete(actions)
    both_spaces = (spaces.Box(-9, 9, (inputs,)), action_space)
    workload = workload_of(both_spaces, settings, TaskSpec(rewards=rewards))
    custom = CustomModules(encoder, actor)
    backend = choose_backend(settings, workload._replace(custom_modules=tuple(custom.present())))
    policy = StateValuePolicy(workload.layout, custom, settings, backend)
    noise = torch.randn(policy.actor.parameters.shape, generator=torch.Generator().manual_seed(0))
    policy.actor.parameters += 0.1 * noise.to(policy.device)
    if settings.std_mode == "state_dependent" and gaussian:  # Or ratios would overflow.
        policy.actor.module.log_std_head.layers[0].weight.data *= 0.1
    return policy


def random_policy(rng, **settings):
    activation = str(rng.choice(["tanh", "relu", "elu"]))
    policy = make_policy(
        int(rng.choice(cases.ODD_SIZES)),
        int(rng.choice([1, 2, 4, 7])),
        gaussian=bool(rng.integers(2)),
        net_arch=tuple(rng.choice(cases.ODD_SIZES, rng.integers(4)).tolist()),
        activation=activation,
        shared_trunk=bool(rng.integers(2)),
        std_mode=str(rng.choice(["learned", "fixed", "state_dependent"])),
        **settings,
    )
    return policy, activation


def float64_weights(network):
    parameters = network.module.named_parameters()
    return {n: w.detach().double().requires_grad_(w.requires_grad) for n, w in parameters}


def assert_gradients(network, loss, weights):
    # A saturated softmax leaves a tiny gradient as the difference of terms near 1.
    assert_close(network.gradients, references.flat_gradient(loss, weights), 3e-5, 0.1)


def random_rollout(policy, rows, more_fields=()):
    rollout = RolloutBuffer(
        rows, 1, {**collected_fields(policy), **TARGET_FIELDS, **dict(more_fields)}
    )
    for name in ("observations", *TARGET_FIELDS):
        rollout[name].normal_()
    outputs = policy.actor.forward(rollout["observations"][:, 0], policy.distribution.heads)
    distribution = references.distribution(*outputs.values())
    actions = rollout["actions"][:, 0].copy_(distribution.sample())
    # Ratios well inside and well outside the clip.
    log_ratios = torch.tensor([-0.5, -0.1, 0.1, 0.5])[torch.randint(4, (rows,))]
    rollout["log_probs"][:, 0] = distribution.log_prob(actions) - log_ratios
    return rollout


def backend_for(settings, **workload):
    """The backend for a task of the lander's size."""
    both_spaces = (spaces.Box(-9, 9, (8,)), spaces.Discrete(4))
    return choose_backend(settings, workload_of(both_spaces, settings)._replace(**workload))
