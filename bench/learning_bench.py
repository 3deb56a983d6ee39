"""Whether each algorithm's presets solve their tasks, by `fastrl train` on seeds 0 to 4.

Each is scored on 100 episodes of Gymnasium's environment. Runs go side by side, on one thread each.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import solve_bench

from fastrl._machine import usable_cpus
from fastrl._settings.presets import find_preset

SEEDS = range(5)
VARIANTS = ("ppo --variant kl_penalty", "ppo --variant ewma")
GOALS = [
    *((algo, "CartPole-v1", 475) for algo in ("a2c", "ppg", "trpo", "npg", *VARIANTS)),
    *((algo, "Pendulum-v1", -200) for algo in ("trpo", "npg")),
    *((algo, "LunarLander-v3", 200) for algo in ("ppg", "trpo", *VARIANTS)),
    *((algo, "Pendulum-v1", -200) for algo in ("ddpg", "td3", "sac")),
    *((algo, "LunarLanderContinuous-v3", 200) for algo in ("td3", "sac")),
    ("ddpg", "MountainCarContinuous-v0", 90),
    ("acer", "CartPole-v1", 475),
    ("acer", "LunarLander-v3", 200),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algos", nargs="*", help="only these")
    algos = parser.parse_args().algos
    print("| Algorithm | Environment | Steps | Goal | Mean | Lowest | Seeds there | Training |")
    print("|---" * 8 + "|")
    with ThreadPoolExecutor(usable_cpus()) as pool:
        for choice, env, goal in GOALS:
            algo, _, variant = choice.partition(" --variant ")
            if algos and algo not in algos:
                continue
            runs = pool.map(partial(solve_bench.run, choice, env), SEEDS)
            returns, seconds, _ = np.array(list(runs)).T
            steps = find_preset(algo, env, {"variant": variant}).timesteps
            print(
                f"| {variant or algo} | {env} | {steps:,} | {goal} | {returns.mean():.0f}"
                f" | {returns.min():.0f} | {(returns >= goal).sum()} | {seconds.mean():.1f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
