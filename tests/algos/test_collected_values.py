"""Behind a large CNN that the actor and the critic share, acting also gives the values."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import fastrl

from support.internals import algorithm_of, collect, policy_of
from support.rich_envs import Rich


@pytest.mark.usefixtures("one_thread")
def test_the_collected_values_are_those_of_the_current_critic():
    image = Box(0, 255, (36, 36), np.uint8)
    small = {"n_envs": 2, "n_steps": 6, "batch_size": 12, "n_epochs": 1, "threads": 1}
    agent = fastrl.PPO(lambda: Rich(image), **small)
    rollout = collect(agent.learn(12))
    expected = policy_of(agent).critic_outputs(rollout.buffer["observations"].flatten(0, 1))
    assert rollout.values is not None
    assert expected.std() > 1e-3
    algorithm_of(agent).update(rollout, 0.0)
    torch.testing.assert_close(rollout.buffer["values"].flatten(), expected.flatten())
