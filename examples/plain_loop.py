"""PPO in a plain PyTorch loop, built on fastrl's ops, rollout buffer and native environments."""

from collections import deque

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import fastrl
from fastrl import ops

ENVS, STEPS = 32, 32
NUMBER, FLAG = ((), torch.float32), ((), torch.bool)
FIELDS = {
    "observation": ((4,), torch.float32),
    "action": ((), torch.int64),
    **dict.fromkeys(("log_prob", "reward", "value", "next_value", "advantage", "return"), NUMBER),
    **dict.fromkeys(("terminated", "truncated", "valid"), FLAG),
}


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs))


def train(rollouts: int = 60) -> float:
    """Trains PPO on CartPole, and returns the mean return of the last training episodes."""
    torch.manual_seed(0)
    envs, buffer = fastrl.envs.make("CartPole-v1", ENVS), fastrl.RolloutBuffer(STEPS, ENVS, FIELDS)
    actor, critic = mlp(2), mlp(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 5e-3)
    observation = torch.from_numpy(envs.reset(seed=0)[0])
    ended, totals, returns = np.zeros(ENVS, bool), np.zeros(ENVS), deque(maxlen=ENVS)

    for _ in range(rollouts):
        with torch.no_grad():
            for step in range(STEPS):
                policy = Categorical(logits=actor(observation))
                action = policy.sample()
                buffer.record(step, observation=observation, value=critic(observation)[:, 0])
                # The step after an episode ends only resets the environment, so it is not valid.
                buffer.record(step, action=action, log_prob=policy.log_prob(action), valid=~ended)
                seen, reward, terminated, truncated, _ = envs.step(action.numpy())
                observation, ended = torch.from_numpy(seen), terminated | truncated
                buffer.record(step, reward=reward / 10, next_value=critic(observation)[:, 0])
                buffer.record(step, terminated=terminated, truncated=truncated)
                totals += reward
                returns.extend(totals[ended])
                totals[ended] = 0
        inputs = (buffer[n] for n in ("reward", "value", "next_value", "terminated", "truncated"))
        ops.gae(*inputs, gamma=0.98, out=(buffer["advantage"], buffer["return"]))

        for _ in range(4):
            for batch in buffer.minibatches(256, valid=buffer["valid"]):
                loss, _ = ops.ppo_loss_categorical(
                    actor(batch["observation"]),
                    critic(batch["observation"])[:, 0],
                    *(batch[name] for name in ("action", "log_prob", "advantage", "return")),
                )
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    return float(np.mean(returns))


if __name__ == "__main__":
    print(f"mean return {train():.0f}")
