"""Searches PPO's settings for an environment, by the cross-entropy method.

Every trial has a seed of its own, from 1,000 up; solve_bench.py confirms a preset on lower ones.
Trials get equal time, by a model of its cost, so that the result does not depend on a noisy clock.
"""

import argparse
import itertools
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import fastrl

FIRST_SEED, EVALUATION_EPISODES = 1000, 200
# The range that each starts from. All are searched by their logarithms.
RANGES = {
    "n_envs": (16, 64),
    "rollout": (1024, 16384),
    "batch_size": (128, 1024),
    "n_epochs": (2, 10),
    "learning_rate": (5e-4, 1e-2),
    "horizon": (20, 1000),
    "trace_horizon": (4, 50),
    "ent_coef": (1e-3, 3e-2),
    "clip_range": (0.15, 0.4),
    "vf_coef": (0.3, 2),
    "std": (0.4, 1.5),
}


def settings_at(point: np.ndarray, *, continuous: bool) -> dict[str, Any]:
    x = dict(zip(RANGES, np.exp(point).tolist(), strict=True))
    n_envs, rollout, batch_size = (
        2 ** round(np.log2(x[name])) for name in ("n_envs", "rollout", "batch_size")
    )
    rollout = max(rollout, 4 * n_envs)
    settings = {
        "n_envs": n_envs,
        "n_steps": rollout // n_envs,
        "batch_size": min(batch_size, rollout),
        "n_epochs": max(round(x["n_epochs"]), 1),
        "learning_rate": f"lin_{x['learning_rate']:.2g}",
        "gamma": round(1 - 1 / (1 + x["horizon"]), 4),
        "gae_lambda": round(1 - 1 / (1 + x["trace_horizon"]), 3),
        **{name: float(f"{x[name]:.2g}") for name in ("ent_coef", "clip_range", "vf_coef")},
        "normalize_obs": True,
        "normalize_value": True,
    }
    return settings | ({"log_std_init": round(float(np.log(x["std"])), 1)} if continuous else {})


def affordable_steps(env: str, settings: dict[str, Any], seconds: float) -> int:
    """From microseconds per step, as measured on the machine in docs/benchmarks.md."""
    rollout = settings["n_envs"] * settings["n_steps"]
    collecting = 0.7 + (1.5 + 12 / settings["n_envs"] if "Lander" in env else 0.1)
    updating = settings["n_epochs"] * (0.8 + 12 / settings["batch_size"]) + 1000 / rollout
    return rollout * max(round(seconds * 1e6 / (collecting + updating) / rollout), 1)


def score(env: str, seconds: float, settings: dict[str, Any], seed: int) -> float:
    agent = fastrl.PPO(env, preset=False, seed=seed, threads=1, **settings)
    agent.learn(affordable_steps(env, settings, seconds))
    envs = fastrl.envs.make(env, EVALUATION_EPISODES, "native")
    return fastrl.evaluate(agent, envs, EVALUATION_EPISODES, seed=seed).mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("--seconds", type=float, default=3, help="of training in each trial")
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--population", type=int, default=40)
    args = parser.parse_args()

    continuous = fastrl.envs.make(args.env).single_action_space.dtype.kind == "f"
    low, high = np.log(list(RANGES.values())).T
    mean, spread = (low + high) / 2, (high - low) / 3
    rng, seeds = np.random.default_rng(0), itertools.count(FIRST_SEED)
    with ProcessPoolExecutor() as pool:
        for generation in range(args.generations):
            points = rng.normal(mean, spread, (args.population, len(mean)))
            trials = [settings_at(point, continuous=continuous) for point in points]
            scores = list(pool.map(partial(score, args.env, args.seconds), trials, seeds))
            elite = points[np.argsort(scores)[-args.population // 4 :]]
            # Scores are noisy, so the spread narrows slowly.
            mean, spread = elite.mean(0), 0.6 * spread + 0.4 * elite.std(0)
            best = settings_at(mean, continuous=continuous)
            quartiles = np.percentile(scores, [0, 25, 50, 75, 100]).round(1).tolist()
            steps = affordable_steps(args.env, best, args.seconds)
            print(f"{generation}: {quartiles}\n  {steps:,} steps, {json.dumps(best)}", flush=True)


if __name__ == "__main__":
    main()
