"""Small environments and models of Stable-Baselines3, for the tests of its saved files."""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

VECTOR = Box(-3, 3, (5,))
PICTURE = Box(0, 255, (36, 40, 3), np.uint8)
MIXED = Dict(
    {
        "a": Discrete(3),
        "b": PICTURE,
        "c": Box(-3, 3, (2, 2)),
        "d": Box(0, 255, (36, 36, 1), np.uint8),
        "f": MultiBinary(2),
    }
)
# Printing these bounds would round them.
TORQUES = Box(np.float32([-1 / 3, 0.123456789]), np.float32([2 / 3, 7.654321]))


class Noise(gymnasium.Env):
    """It gives random observations, and keeps the actions that it gets."""

    def __init__(self, observations=VECTOR, actions=TORQUES):
        self.observation_space, self.action_space = observations, actions
        self.steps, self.actions = 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        self.actions.append(action)
        return self.observation_space.sample(), self.np_random.random(), self.steps == 6, False, {}


def small_model(algorithm, policy, env, policy_kwargs=None, **arguments):
    """Its weights are moved at random, so that no bias is zero and no target equals its network."""
    usual = {"n_steps": 8, "batch_size": 8}
    if issubclass(algorithm, OffPolicyAlgorithm):
        usual = {"buffer_size": 64, "batch_size": 4, "learning_starts": 8}
    elif algorithm.__name__ == "A2C":
        usual = {}
    else:
        usual |= {"n_critic_updates" if algorithm.__name__ == "TRPO" else "n_epochs": 1}
    kwargs = {"net_arch": [7, 6]} | (policy_kwargs or {})
    if not issubclass(algorithm, OffPolicyAlgorithm):
        kwargs["ortho_init"] = False
    model = algorithm(policy, env, policy_kwargs=kwargs, seed=0, device="cpu", **usual | arguments)
    with torch.no_grad():
        for weights in model.policy.parameters():
            weights += torch.randn_like(weights) * 0.7 / weights[0].numel() ** 0.5
    return model


def saved(model, folder):
    model.save(folder / "model.zip")
    return folder / "model.zip"


def observations_of(space, count=16):
    batch = batch_space(space, count)
    batch.seed(0)
    return batch.sample()


@torch.no_grad()
def values_of(model, observations):
    """What `agent.value` means for each kind of model."""
    policy = model.policy
    inputs, _ = policy.obs_to_tensor(observations)
    if hasattr(policy, "predict_values"):
        return policy.predict_values(inputs)[:, 0]
    if hasattr(policy, "q_net"):
        return policy.q_net(inputs).amax(1)
    if hasattr(policy, "quantile_net"):
        return policy.quantile_net(inputs).mean(1).amax(1)
    values = policy.critic(inputs, policy._predict(inputs, deterministic=True))
    return torch.cat(values, 1).amin(1) if isinstance(values, tuple) else values.mean((1, 2))


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-5)


def assert_alike(agent, model, observations, seen=None):
    """`seen` is what the model gets in place of the observations."""
    seen = observations if seen is None else seen
    assert_close(agent.predict(observations)[0], model.predict(seen, deterministic=True)[0])
    assert_close(agent.value(observations), values_of(model, seen))
