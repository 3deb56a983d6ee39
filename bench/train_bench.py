"""Whole training runs on one thread: against Stable-Baselines3, and against the sgemm rate."""

from itertools import pairwise

import harness
import trainers

import fastrl

CARTPOLE = {"n_steps": 1024, "batch_size": 64, "n_epochs": 4}
PENDULUM = {"n_envs": 4, "n_steps": 1024, "batch_size": 256, "n_epochs": 2, "activation": "relu"}


def pendulum_against_sgemm() -> None:
    agent = fastrl.PPO("Pendulum-v1", threads=1, preset=False, env_backend="native", **PENDULUM)
    steps = PENDULUM["n_envs"] * PENDULUM["n_steps"]
    # Each of the two networks goes forward once to collect, and both ways in each epoch.
    weights = sum(inputs * outputs for inputs, outputs in pairwise((3, 64, 64, 1)))
    flops = 2 * 2 * weights * (1 + 3 * PENDULUM["n_epochs"])
    seconds, share = harness.against_sgemm(lambda: agent.learn(steps), flops * steps, bar=75)
    print(f"\nPendulum-v1 on native, {PENDULUM}")
    print(f"  {steps / seconds:,.0f} steps/s at {flops:,} flops a step: {share}")


def main() -> None:
    harness.start("PPO end to end, one thread")
    pendulum_against_sgemm()
    # Random policies score about 22 and -180.
    trainers.race("CartPole-v1", "gymnasium", CARTPOLE, turns=5, learnt=100, bar=10)
    trainers.race("LunarLander-v3", "native", trainers.ZOO_LANDER, turns=8, learnt=-120, bar=50)


if __name__ == "__main__":
    main()
