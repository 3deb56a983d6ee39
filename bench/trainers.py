"""fastrl and Stable-Baselines3 at the same settings, taking turns rollout by rollout."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import harness
import numpy as np

import fastrl

N_ENVS = 16
# The RL Zoo's. Its other settings are the defaults, which the two libraries share.
ZOO_LANDER = {
    "n_steps": 1024,
    "batch_size": 64,
    "n_epochs": 4,
    "gamma": 0.999,
    "gae_lambda": 0.98,
    "ent_coef": 0.01,
}
# Trains on one more rollout, and returns the recent mean return.
Trainer = Callable[[], float]


def _trainers(env: str, backend: str, settings: Mapping[str, Any]) -> dict[str, Trainer]:
    rows = N_ENVS * settings["n_steps"]
    common = {**settings, "seed": 0, "device": "cpu"}
    agent = fastrl.PPO(env, n_envs=N_ENVS, threads=1, preset=False, env_backend=backend, **common)
    trainers = {"fastrl": lambda: next(agent.iterate(rows))["episode_return"]}
    if sb3 := harness.peer("stable_baselines3"):
        model = sb3.PPO("MlpPolicy", sb3.common.env_util.make_vec_env(env, N_ENVS), **common)

        def train_peer() -> float:
            model.learn(rows, reset_num_timesteps=False)
            return float(np.mean([episode["r"] for episode in model.ep_info_buffer]))

        trainers["Stable-Baselines3"] = train_peer
    return trainers


def race(
    env: str, backend: str, settings: Mapping[str, Any], rollouts: int, learnt: float, bar: float
) -> dict[str, float]:
    """Each one's seconds in all. `learnt` is a return that all must have reached."""
    trainers = _trainers(env, backend, settings)
    seconds, returns = dict.fromkeys(trainers, 0.0), {}
    for _ in range(rollouts):
        for name, train in trainers.items():
            started = time.perf_counter()
            returns[name] = train()
            seconds[name] += time.perf_counter() - started
    if min(returns.values()) < learnt:
        raise SystemExit(f"not everyone learnt: the returns are {returns}")
    steps = rollouts * N_ENVS * settings["n_steps"]
    title = f"{env} on {backend}, {N_ENVS} environments, {settings}: time per step of {steps:,}"
    harness.report(title, {n: s / steps for n, s in seconds.items()}, {"Stable-Baselines3": bar})
    for name, total in seconds.items():
        print(f"  {name}: {total:.1f} s, {steps / total:,.0f} steps/s, return {returns[name]:.0f}")
    return seconds
