"""Inventory control as a `CompiledEnv`: order each day, against random demand and a lead time.

python examples/inventory.py
cd examples && fastrl train --algo ppo --env inventory:Inventory-v0 --total-timesteps 512000
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import fastrl

LEAD_TIME = 3  # The days from an order to its delivery.
CAPACITY = 60
LARGEST_ORDER = 12


class Inventory(fastrl.envs.CompiledEnv):
    observation_space = Box(0, CAPACITY, (1 + LEAD_TIME,))
    action_space = Discrete(LARGEST_ORDER + 1)
    max_episode_steps = 100

    # A field with a default is a keyword argument.
    mean_demand: float = 5.0
    holding_cost: float = 0.1
    order_cost: float = 1.0
    penalty: float = 2.0

    # A field without one is state.
    stock: int
    on_the_way: np.ndarray

    def reset_state(self, rng: np.random.Generator) -> None:
        self.stock = rng.integers(10, 30)
        self.on_the_way = np.zeros(LEAD_TIME, dtype=int)

    def step_state(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        self.stock = min(self.stock + self.on_the_way[0], CAPACITY)
        for day in range(LEAD_TIME - 1):
            self.on_the_way[day] = self.on_the_way[day + 1]
        self.on_the_way[-1] = action

        demand = rng.poisson(self.mean_demand)
        sold = min(demand, self.stock)
        self.stock -= sold
        cost = self.holding_cost * self.stock + self.penalty * (demand - sold)
        if action > 0:
            cost += self.order_cost
        return -cost, False

    def observe(self) -> tuple[int, np.ndarray]:
        return self.stock, self.on_the_way


gymnasium.register("Inventory-v0", Inventory)


def order_up_to(level: int, episodes: int = 100) -> float:
    """The mean return of the textbook rule, which tops the stock and the orders up to a level."""
    env, total = Inventory(), 0.0
    for seed in range(episodes):
        observation, truncated = env.reset(seed=seed)[0], False
        while not truncated:
            order = int(np.clip(level - observation.sum(), 0, LARGEST_ORDER))
            observation, reward, _, truncated, _ = env.step(order)
            total += reward
    return total / episodes


def train(timesteps: int = 512_000) -> fastrl.PPO:
    agent = fastrl.PPO(
        Inventory, n_envs=16, n_steps=128, batch_size=256, gamma=0.95, normalize_obs=True, seed=0
    )
    agent.learn(timesteps)
    return agent


if __name__ == "__main__":
    print(f"PPO: {fastrl.evaluate(train()).mean:.1f}")
    print(f"ordering up to 26: {order_up_to(26):.1f}")
