"""Training on Gymnasium's Python CartPole against Stable-Baselines3, at the same settings."""

import time
from collections.abc import Callable

import harness
import numpy as np

import fastrl

ENV, N_ENVS, ROLLOUTS = "CartPole-v1", 16, 5
SETTINGS = {"n_steps": 1024, "batch_size": 64, "n_epochs": 4, "seed": 0, "device": "cpu"}
ROLLOUT_STEPS = N_ENVS * SETTINGS["n_steps"]
# A random policy scores about 22.
LEARNT_RETURN = 100


def fastrl_trainer() -> Callable[[], float]:
    """A function that trains on one more rollout, and returns the recent mean return."""
    agent = fastrl.PPO(
        ENV, n_envs=N_ENVS, threads=1, preset=False, env_backend="gymnasium", **SETTINGS
    )
    return lambda: next(agent.iterate(ROLLOUT_STEPS))["episode_return"]


def main() -> None:
    harness.start(f"PPO on {ENV}: {N_ENVS} environments, {SETTINGS}, one thread")
    trainers = {"fastrl": fastrl_trainer()}
    if sb3 := harness.peer("stable_baselines3"):
        model = sb3.PPO("MlpPolicy", sb3.common.env_util.make_vec_env(ENV, N_ENVS), **SETTINGS)

        def train_peer() -> float:
            model.learn(ROLLOUT_STEPS, reset_num_timesteps=False)
            return float(np.mean([episode["r"] for episode in model.ep_info_buffer]))

        trainers["Stable-Baselines3"] = train_peer

    seconds, returns = dict.fromkeys(trainers, 0.0), {}
    for _ in range(ROLLOUTS):
        for name, train in trainers.items():
            started = time.perf_counter()
            returns[name] = train()
            seconds[name] += (time.perf_counter() - started) / (ROLLOUTS * ROLLOUT_STEPS)
    if min(returns.values()) < LEARNT_RETURN:
        raise SystemExit(f"not everyone learnt: the returns are {returns}")
    title = f"Time per environment step, over all {ROLLOUTS * ROLLOUT_STEPS:,}"
    harness.report(title, seconds, {"Stable-Baselines3": 10})
    for name, mean in returns.items():
        print(f"  {name}: {1 / seconds[name]:,.0f} steps/s, and a return of {mean:.0f} at the end")


if __name__ == "__main__":
    main()
