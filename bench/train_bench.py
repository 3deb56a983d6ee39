"""Whole training runs on one thread: against Stable-Baselines3, and against the sgemm rate."""

from itertools import pairwise

import harness
import trainers

import fastrl

CARTPOLE = {"n_steps": 1024, "batch_size": 64, "n_epochs": 4}
PENDULUM = {"n_envs": 4, "n_steps": 1024, "batch_size": 256, "n_epochs": 2, "activation": "relu"}


def pendulum_against_sgemm() -> None:
    agent = fastrl.PPO("Pendulum-v1", threads=1, preset=False, env_backend="native", **PENDULUM)
    rows = PENDULUM["n_envs"] * PENDULUM["n_steps"]
    # Each of the two networks goes forward once to collect, and both ways in each epoch.
    weights = sum(inputs * outputs for inputs, outputs in pairwise((3, 64, 64, 1)))
    flops = 2 * 2 * weights * (1 + 3 * PENDULUM["n_epochs"])
    sgemms = harness.sgemm_contenders()
    seconds = harness.race({"fastrl": lambda: agent.learn(rows), **sgemms}, rounds=25)
    rate = harness.SGEMM_FLOPS / min(seconds[name] for name in sgemms)
    share = 100 * flops * rows / seconds["fastrl"] / rate
    print(
        f"\nPendulum-v1 on native, {PENDULUM}\n  {rows / seconds['fastrl']:,.0f} steps/s at"
        f" {flops:,} flops a step: {share:.0f}% of sgemm's {rate / 1e9:.0f} GFLOP/s"
        f"{harness.verdict(share, 50, unit='%')}"
    )


def main() -> None:
    harness.start("PPO end to end, one thread")
    pendulum_against_sgemm()
    # Random policies score about 22 and -180.
    trainers.race("CartPole-v1", "gymnasium", CARTPOLE, turns=5, learnt=100, bar=10)
    trainers.race("LunarLander-v3", "native", trainers.ZOO_LANDER, turns=8, learnt=-120, bar=50)


if __name__ == "__main__":
    main()
