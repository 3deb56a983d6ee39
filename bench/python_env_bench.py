"""Environments in Python: fastrl's own share of a rollout, and Hopper against two peers."""

import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import gymnasium
import harness
import trainers

import fastrl

N_ENVS, SHARE_BAR, HOPPER_BAR = 16, 15, 5
# Enough steps for each environment to run for a few seconds.
STEPS = {"Hopper-v4": 2**15, "LunarLander-v3": 2**16, "Pendulum-v1": 2**17, "CartPole-v1": 2**18}


def fastrl_share(env_id: str, steps: int) -> None:
    """Some of the timers' own cost falls outside of them, and so counts against fastrl."""
    inside, clock = 0.0, time.perf_counter

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            nonlocal inside
            started = clock()
            result = method(*arguments, **options)
            inside += clock() - started
            return result

        return call

    def make() -> gymnasium.Env:
        env = gymnasium.make(env_id, disable_env_checker=True)
        env.step, env.reset = timed(env.step), timed(env.reset)
        return env

    agent = fastrl.PPO(make, n_envs=N_ENVS, threads=1, normalize_obs=True)
    inside = 0.0
    whole = deque(agent.iterate(steps), 1)[0]["collect_seconds"]
    share = 100 * (1 - inside / whole)
    print(
        f"  {env_id:<16}a step {1e6 * whole / steps:6.1f} us, fastrl's"
        f" {1e6 * (whole - inside) / steps:4.1f} us: {share:4.1f}%"
        f"{harness.verdict(share, SHARE_BAR, at_most=True, unit='%')}"
    )


def hopper(n_envs: int) -> None:
    """Times PPO at CleanRL's settings, without value clipping or the learning-rate schedule."""
    match = trainers.Match(
        peers=("stable_baselines3", "sbx"), n_envs=n_envs, normalized=True, warm_up_turns=1
    )
    settings = {"n_steps": 2048 // n_envs, "batch_size": 64, "n_epochs": 10}
    # A random policy scores about 17.
    trainers.race("Hopper-v4", "gymnasium", settings, 12, 100, HOPPER_BAR, match)


def main() -> None:
    warnings.filterwarnings("ignore", ".*out of date")
    harness.hold_to_one_core()
    harness.start("PPO in Gymnasium's environments, one core")
    print(f"\nA rollout of {N_ENVS} environments")
    for env_id, steps in STEPS.items():
        fastrl_share(env_id, steps)
    for n_envs in (1, N_ENVS):
        hopper(n_envs)


if __name__ == "__main__":
    main()
