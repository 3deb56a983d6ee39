"""Searches an algorithm's settings for an environment, by the cross-entropy method.

Every trial has a seed of its own, from 1,000 up; solve_bench.py confirms a preset on lower ones.
Trials get equal training time according to a cost model, so that no result depends on a clock.
"""

import argparse
import itertools
import json
import logging
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import fastrl

FIRST_SEED, EVALUATION_EPISODES = 1000, 200
# The initial range of each setting. All are searched on a logarithmic scale.
SHARED = {"n_envs": (16, 64), "horizon": (20, 1000), "trace_horizon": (4, 50), "std": (0.4, 1.5)}
NATURAL = {
    "rollout": (2048, 16384),
    "batch_size": (128, 512),
    "n_critic_updates": (2, 6),
    "learning_rate": (1e-3, 6e-3),
    "target_kl": (0.01, 0.1),
    "cg_damping": (1e-3, 0.1),
    "cg_max_steps": (6, 20),
    "sub_sampling_factor": (2, 8),
    "ent_coef": (1e-3, 3e-2),
}
RANGES = {
    "ppo": {
        "rollout": (1024, 16384),
        "batch_size": (128, 1024),
        "n_epochs": (2, 10),
        "learning_rate": (5e-4, 1e-2),
        "ent_coef": (1e-3, 3e-2),
        "clip_range": (0.15, 0.4),
        "vf_coef": (0.3, 2),
    },
    "a2c": {
        "rollout": (256, 2048),
        "learning_rate": (1e-3, 1e-2),
        "ent_coef": (1e-3, 3e-2),
        "vf_coef": (0.3, 2),
    },
    "trpo": NATURAL,
    "npg": NATURAL,
}
POWERS_OF_TWO = ("n_envs", "rollout", "batch_size")
COUNTS = ("n_epochs", "n_critic_updates", "cg_max_steps", "sub_sampling_factor")


def rounded(name: str, value: float) -> float:
    if name in POWERS_OF_TWO:
        return 2 ** round(np.log2(value))
    return max(round(value), 1) if name in COUNTS else float(f"{value:.2g}")


def settings_at(algo: str, point: np.ndarray, *, continuous: bool) -> dict[str, Any]:
    names = SHARED | RANGES[algo]
    x: dict[str, Any] = {n: rounded(n, v) for n, v in zip(names, np.exp(point), strict=True)}
    rollout, std = max(x.pop("rollout"), 4 * x["n_envs"]), x.pop("std")
    decaying = "target_kl" if "target_kl" in x else "learning_rate"
    x |= {
        "n_steps": rollout // x["n_envs"],
        decaying: f"lin_{x[decaying]}",
        "gamma": round(1 - 1 / (1 + x.pop("horizon")), 4),
        "gae_lambda": round(1 - 1 / (1 + x.pop("trace_horizon")), 3),
        **dict.fromkeys(("normalize_obs", "normalize_value", "normalize_advantage"), True),
    }
    x |= {"batch_size": min(x["batch_size"], rollout)} if "batch_size" in x else {}
    return x | ({"log_std_init": round(float(np.log(std)), 1)} if continuous else {})


def affordable_steps(env: str, settings: dict[str, Any], seconds: float) -> int:
    """The steps that fit in `seconds`, by microsecond costs from docs/benchmarks.md's machine."""
    rollout = settings["n_envs"] * settings["n_steps"]
    collecting = 0.7 + (1.5 + 12 / settings["n_envs"] if "Lander" in env else 0.1)
    overhead = 12 / settings.get("batch_size", rollout)
    updating = settings.get("n_epochs", 1) * (0.8 + overhead) + 400 / rollout
    if "cg_max_steps" in settings:
        solving = 0.55 * settings["cg_max_steps"] / settings["sub_sampling_factor"]
        updating = 1 + solving + settings["n_critic_updates"] * (0.4 + overhead) + 2000 / rollout
    return rollout * max(round(seconds * 1e6 / (collecting + updating) / rollout), 1)


def score(algo: str, env: str, seconds: float, settings: dict[str, Any], seed: int) -> float:
    logging.getLogger("fastrl").setLevel(logging.ERROR)  # Poor settings skip steps.
    agent = getattr(fastrl, algo.upper())(env, preset=False, seed=seed, threads=1, **settings)
    agent.learn(affordable_steps(env, settings, seconds))
    envs = fastrl.envs.make(env, EVALUATION_EPISODES, "native")
    return fastrl.evaluate(agent, envs, EVALUATION_EPISODES, seed=seed).mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("--algo", choices=RANGES, default="ppo")
    parser.add_argument("--seconds", type=float, default=3, help="of training in each trial")
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--population", type=int, default=40)
    args = parser.parse_args()

    continuous = fastrl.envs.make(args.env).single_action_space.dtype.kind == "f"
    low, high = np.log(list((SHARED | RANGES[args.algo]).values())).T
    mean, std = (low + high) / 2, (high - low) / 3
    rng, seeds = np.random.default_rng(0), itertools.count(FIRST_SEED)
    with ProcessPoolExecutor() as pool:
        for generation in range(args.generations):
            points = rng.normal(mean, std, (args.population, len(mean)))
            trials = [settings_at(args.algo, point, continuous=continuous) for point in points]
            scores = list(
                pool.map(partial(score, args.algo, args.env, args.seconds), trials, seeds)
            )
            elite = points[np.argsort(scores)[-args.population // 4 :]]
            # Scores are noisy, so the std narrows slowly.
            mean, std = elite.mean(0), 0.6 * std + 0.4 * elite.std(0)
            best = settings_at(args.algo, mean, continuous=continuous)
            quartiles = np.percentile(scores, [0, 25, 50, 75, 100]).round(1).tolist()
            steps = affordable_steps(args.env, best, args.seconds)
            print(f"{generation}: {quartiles}\n  {steps:,} steps, {json.dumps(best)}", flush=True)


if __name__ == "__main__":
    main()
