"""Times PPO with each feature for hard tasks against plain PPO."""

from functools import partial
from typing import Any

import gymnasium
import harness
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import fastrl
from fastrl._training.agent import internals_of

ENVS, STEPS, BAR = 16, 256, 80
UPDATES = {
    "the defaults: batch 64, 10 epochs": {},
    "batch 256, 4 epochs": {"batch_size": 256, "n_epochs": 4},
}
FEATURES = ("plain", "multi-discrete", "masks", "vector rewards", "central critic")


class Idle(gymnasium.Env):
    """An environment that costs almost nothing, so that it does not hide fastrl's overhead."""

    observation_space = state_space = Box(-1, 1, (8,))

    def __init__(self, feature: str) -> None:
        self.action_space = MultiDiscrete([3, 3]) if feature == "multi-discrete" else Discrete(6)
        self.seen = list(np.random.default_rng(0).uniform(-1, 1, (200, 8)).astype(np.float32))
        self.reward: Any = 1.0
        self.info = {"action_mask": np.int8([1, 0, 1, 1, 0, 1])} if feature == "masks" else {}
        if feature == "central critic":
            self.info = {"state": self.seen[0]}
        if feature == "vector rewards":
            self.reward_space, self.reward = Box(0, 1, (3,)), np.float32([1, 0, 1])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.time = 0
        return self.seen[0], self.info

    def step(self, action: Any) -> tuple[Any, ...]:
        self.time += 1
        return self.seen[self.time], self.reward, False, self.time == 199, self.info


def against_plain(title: str, update: dict[str, int]) -> None:
    agents = {
        feature: fastrl.PPO(
            partial(Idle, feature),
            central_critic=feature == "central critic",
            **{"n_envs": ENVS, "n_steps": STEPS, "threads": 1, "net_backend": "native", **update},
        )
        for feature in FEATURES
    }
    seconds = harness.race({name: partial(a.learn, ENVS * STEPS) for name, a in agents.items()})
    weights = {
        name: sum(len(n.parameters) for n in internals_of(a).policy.networks)
        for name, a in agents.items()
    }
    print(f"\n{title}: a step's time, and the share of plain PPO's speed, as is and per flop")
    for name, elapsed in seconds.items():
        step, share = 1e6 * elapsed / (ENVS * STEPS), 100 * seconds["plain"] / elapsed
        per_flop = share * weights[name] / weights["plain"]
        verdict = harness.verdict(per_flop, None if name == "plain" else BAR, unit="%")
        print(f"  {name:<16}{step:6.1f} us {share:5.0f}% {per_flop:5.0f}%{verdict}")


def main() -> None:
    harness.start("The features of hard tasks, one thread")
    for title, update in UPDATES.items():
        against_plain(title, update)


if __name__ == "__main__":
    main()
