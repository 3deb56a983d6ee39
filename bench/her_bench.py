"""Whether HER solves two tasks with sparse rewards that plain replay does not.

FetchReach needs `pip install gymnasium-robotics==1.4.2 mujoco==3.3.7`, because that release cannot
make it on MuJoCo 4.2. Each run takes one thread.
"""

import argparse
import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from harness import peer, start

import fastrl

EPISODES = 50
SOLVED = 0.9


class BitFlip(gymnasium.Env):
    """The task of the HER paper: an action flips one bit, and a step costs 1 until all match."""

    def __init__(self, bits: int = 15) -> None:
        names = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(bits) for name in names})
        self.action_space = spaces.Discrete(bits)

    def _observe(self) -> dict[str, np.ndarray]:
        parts = {"observation": self.state, "achieved_goal": self.state, "desired_goal": self.goal}
        return {name: bits.copy() for name, bits in parts.items()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(
            2, size=(2, self.action_space.n), dtype="i1"
        )
        return self._observe(), {}

    def step(self, action: int) -> Any:
        self.state[action] ^= 1
        solved = bool(self.compute_terminated(self.state, self.goal, {}))
        return self._observe(), solved - 1.0, solved, False, {"is_success": solved}

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0


gymnasium.register("BitFlip-v0", entry_point=BitFlip, max_episode_steps=15)

TASKS = {
    "bits": (
        fastrl.DQN,
        "BitFlip-v0",
        {
            "total_timesteps": 60_000,
            "net_arch": [256],
            "batch_size": 128,
            "learning_rate": 1e-3,
            "gamma": 0.9,
            "target_update_interval": 500,
        },
    ),
    "reach": (
        fastrl.SAC,
        "gymnasium_robotics:FetchReach-v4",
        {
            "total_timesteps": 4000,
            "net_arch": [64, 64],
            "learning_rate": 1e-3,
            "learning_starts": 1000,
            "gamma": 0.95,
            "normalize_obs": True,
        },
    ),
}


def evaluate(agent: Any, env_id: str) -> tuple[float, float]:
    """Returns the share of episodes that end at their goal, and the mean return."""
    successes, total = 0, 0.0
    with gymnasium.make(env_id) as env:
        for episode in range(EPISODES):
            (observation, info), is_over = env.reset(seed=10**6 + episode), False
            while not is_over:
                action, _ = agent.predict(observation, deterministic=True)
                observation, reward, terminated, truncated, info = env.step(action)
                total, is_over = total + float(reward), terminated or truncated
            successes += bool(info["is_success"])
    return successes / EPISODES, total / EPISODES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--timesteps", type=int, help="instead of each task's own budget")
    arguments = parser.parse_args()
    start(f"HER against plain replay: the share of {EPISODES} episodes that end at the goal")
    for task in arguments.tasks:
        if task == "reach" and peer("gymnasium_robotics") is None:
            continue
        kind, env_id, settings = TASKS[task]
        timesteps = arguments.timesteps or settings["total_timesteps"]
        settings = settings | {"total_timesteps": timesteps}
        for her in ("future", None):
            runs = []
            for seed in range(arguments.seeds):
                agent = kind(env_id, her=her, seed=seed, threads=1, preset=False, **settings)
                started = time.process_time()
                agent.learn(timesteps).close()
                seconds = time.process_time() - started
                runs.append((*evaluate(agent, env_id), seconds))
            shares, returns, seconds = np.transpose(runs)
            print(
                f"{kind.__name__} on {env_id}, her={her}: {' '.join(f'{s:.2f}' for s in shares)},"
                f" return {returns.mean():.1f}, {seconds.mean():.1f} s of CPU time a run,"
                f" {'solved' if shares.min() >= SOLVED else 'not solved'}",
                flush=True,
            )


if __name__ == "__main__":
    main()
