"""Gives PPO a warm start on the lunar lander, by cloning a scripted pilot with plain PyTorch.

The cloned policy lands from the start, and PPO goes on from there. For comparison, the script also
trains a new policy for as many steps.
"""

import gymnasium
import numpy as np
import torch
from gymnasium.envs.box2d.lunar_lander import heuristic

import fastrl

ENV_ID = "LunarLander-v3"


def demonstrate(episodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the observations and actions of the pilot that comes with Gymnasium."""
    env, observations, actions = gymnasium.make(ENV_ID), [], []
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        is_over = False
        while not is_over:
            observations.append(observation)
            actions.append(heuristic(env, observation))
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            is_over = terminated or truncated
    return np.array(observations), np.array(actions)


def clone(agent: fastrl.PPO, observations: np.ndarray, actions: np.ndarray, steps: int) -> None:
    """Trains a copy of the policy to make the actions likely, and hands it back to the agent."""
    policy = agent.to_torch()
    optimizer, rng = torch.optim.Adam(policy.parameters(), lr=3e-3), np.random.default_rng(0)
    for _ in range(steps):
        batch = rng.integers(len(actions), size=64)
        loss = -policy.log_prob(observations[batch], actions[batch]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    agent.load_state_dict(policy.state_dict())


def new_agent() -> fastrl.PPO:
    return fastrl.PPO(ENV_ID, preset=False, normalize_value=True, gamma=0.999)


if __name__ == "__main__":
    timesteps = 40_960
    print("PPO alone:    ", fastrl.evaluate(new_agent().learn(timesteps)))
    agent = new_agent()
    clone(agent, *demonstrate(episodes=20), steps=1000)
    print("cloned:       ", fastrl.evaluate(agent))
    # The critic has learned nothing yet, so large steps would undo the cloning.
    agent.update_settings(learning_rate=5e-5)
    print("then with PPO:", fastrl.evaluate(agent.learn(timesteps)))
