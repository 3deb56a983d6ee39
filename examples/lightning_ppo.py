"""PPO as a PyTorch Lightning module, built on fastrl's ops. It takes Discrete or Box actions.

pip install pytorch-lightning && python examples/lightning_ppo.py Pendulum-v1
"""

import sys
from collections import deque
from collections.abc import Iterator

import numpy as np
import pytorch_lightning as lightning
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.utils.data import DataLoader, IterableDataset

import fastrl
from fastrl import ops

ENVS, STEPS, BATCH, PASSES = 32, 64, 256, 4
GAMMA, REWARD_SCALE = 0.95, 0.1


def mlp(inputs: int, outputs: int) -> nn.Module:
    hidden = (nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Rollouts(IterableDataset):
    """A dataset that collects a new rollout in each Lightning epoch, and yields its minibatches."""

    def __init__(self, model: "PPO") -> None:
        self.model, self.envs = model, model.envs
        space, number, flag = self.envs.single_action_space, ((), torch.float32), ((), torch.bool)
        fields = {
            "observation": (self.envs.single_observation_space.shape, torch.float32),
            "action": (space.shape, torch.float32 if model.is_continuous else torch.int64),
            **dict.fromkeys(("log_prob", "reward", "value", "next_value"), number),
            **dict.fromkeys(("advantage", "return"), number),
            **dict.fromkeys(("terminated", "truncated", "valid"), flag),
        }
        self.buffer = fastrl.RolloutBuffer(STEPS, ENVS, fields)
        self.observation = torch.from_numpy(self.envs.reset(seed=0)[0])
        self.ended, self.totals = np.zeros(ENVS, bool), np.zeros(ENVS)

    @torch.no_grad()
    def collect(self, step: int) -> None:
        model, record, space = self.model, self.buffer.record, self.envs.single_action_space
        policy = model.policy(self.observation)
        action = policy.sample()
        record(step, observation=self.observation, value=model.value(self.observation))
        # The step after an episode ends only resets the environment, so mark it as not valid.
        record(step, action=action, log_prob=policy.log_prob(action), valid=~self.ended)
        taken = (
            action.numpy().clip(space.low, space.high) if model.is_continuous else action.numpy()
        )
        seen, reward, terminated, truncated, _ = self.envs.step(taken)
        self.observation, self.ended = torch.from_numpy(seen), terminated | truncated
        record(step, reward=REWARD_SCALE * reward, next_value=model.value(self.observation))
        record(step, terminated=terminated, truncated=truncated)
        self.totals += reward
        model.returns.extend(self.totals[self.ended])
        self.totals[self.ended] = 0

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        buffer = self.buffer
        for step in range(STEPS):
            self.collect(step)
        inputs = (buffer[n] for n in ("reward", "value", "next_value", "terminated", "truncated"))
        ops.gae(*inputs, gamma=GAMMA, gae_lambda=0.9, out=(buffer["advantage"], buffer["return"]))
        for _ in range(PASSES):
            yield from buffer.minibatches(BATCH, valid=buffer["valid"])


class PPO(lightning.LightningModule):
    def __init__(self, env_id: str) -> None:
        super().__init__()
        self.automatic_optimization = False  # Lightning requires this with two optimisers.
        self.envs, self.returns = fastrl.envs.make(env_id, ENVS), deque(maxlen=ENVS)
        (inputs,), space = self.envs.single_observation_space.shape, self.envs.single_action_space
        self.is_continuous = isinstance(space, Box)
        outputs = space.shape[0] if self.is_continuous else int(space.n)
        self.actor, self.critic = mlp(inputs, outputs), mlp(inputs, 1)
        self.log_std = nn.Parameter(torch.zeros(outputs))

    def policy(self, observations: Tensor) -> Distribution:
        if self.is_continuous:
            return Independent(Normal(self.actor(observations), self.log_std.exp()), 1)
        return Categorical(logits=self.actor(observations))

    def value(self, observations: Tensor) -> Tensor:
        return self.critic(observations)[:, 0]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(Rollouts(self), batch_size=None)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        of_actor = torch.optim.Adam([*self.actor.parameters(), self.log_std], 2e-3)
        return [of_actor, torch.optim.Adam(self.critic.parameters(), 5e-3)]

    def training_step(self, batch: dict[str, Tensor]) -> None:
        outputs, values = self.actor(batch["observation"]), self.value(batch["observation"])
        recorded = [batch[name] for name in ("action", "log_prob", "advantage", "return")]
        if self.is_continuous:
            loss, stats = ops.ppo_loss_gaussian(outputs, self.log_std, values, *recorded)
        else:
            loss, stats = ops.ppo_loss_categorical(outputs, values, *recorded)
        self.zero_grad()
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
        self.log_dict(stats, logger=False)


def train(env_id: str, rollouts: int = 60, **options: bool) -> float:
    """Trains PPO, and returns the mean return of the last training episodes."""
    torch.manual_seed(0)
    model, plain = PPO(env_id), {"logger": False, "enable_checkpointing": False}
    lightning.Trainer(max_epochs=rollouts, accelerator="cpu", **plain, **options).fit(model)
    return float(np.mean(model.returns))


if __name__ == "__main__":
    print(f"mean return {train(sys.argv[1] if sys.argv[1:] else 'CartPole-v1'):.0f}")
