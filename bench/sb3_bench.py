"""Scripts for Stable-Baselines3 on `fastrl.sb3`, on one core.

The lander tutorial is that of the Hugging Face Deep RL Course: PPO on 16 of Gymnasium's landers
from `make_vec_env`, with the RL Zoo's settings. fastrl's share is all the time that `learn` spends
outside their `step`.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import harness
from trainers import ZOO_LANDER

import fastrl
import fastrl.sb3

LANDER = "LunarLander-v3"
SOLVED, LARGEST_SHARE, LEAST_RATIO = 200, 15, 0.95
# The class, the id, and the steps of one timed call.
WITH_AN_ID = (
    ("PPO", LANDER, 16_384),
    ("A2C", "CartPole-v1", 10_000),
    ("DQN", "CartPole-v1", 10_000),
    ("SAC", "Pendulum-v1", 200),
)


def tutorial(library: Any, steps: int, seed: int, clock: Callable[[], float]) -> None:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    envs, in_envs = make_vec_env(LANDER, n_envs=16), 0.0
    step = envs.step

    def timed_step(actions: Any) -> Any:
        nonlocal in_envs
        started = clock()
        result = step(actions)
        in_envs += clock() - started
        return result

    envs.step = timed_step
    model = library.PPO("MlpPolicy", envs, seed=seed, device="cpu", **ZOO_LANDER)
    started = clock()
    model.learn(steps)
    seconds = clock() - started
    mean, std = evaluate_policy(model, Monitor(gymnasium.make(LANDER)), n_eval_episodes=100)
    share, is_ours = 100 * (1 - in_envs / seconds), library is fastrl.sb3
    print(f"\nThe lander tutorial on {library.__name__}, {model.num_timesteps:,} steps")
    print(f"  {seconds:.1f} s, of which the environments took {in_envs:.1f} s")
    verdict = harness.verdict(share, LARGEST_SHARE if is_ours else None, at_most=True, unit="%")
    print(f"  the library's own share: {share:.1f}%{verdict}")
    print(f"  return over 100 episodes: {mean:.0f} +- {std:.0f}", end="")
    print(harness.verdict(mean, SOLVED if is_ours else None, unit=""))


def with_an_id(name: str, env_id: str, steps: int, clock: Callable[[], float]) -> None:
    model = getattr(fastrl.sb3, name)("MlpPolicy", env_id, seed=0, device="cpu")
    agent = getattr(fastrl, name)(env_id, **model.agent.settings)
    contenders = {
        "fastrl.sb3": lambda: model.learn(steps, reset_num_timesteps=False),
        "agent": lambda: agent.learn(steps),
    }
    best = dict.fromkeys(contenders, float("inf"))
    for contender in list(contenders) * 8:
        started = clock()
        contenders[contender]()
        best[contender] = min(best[contender], clock() - started)
    ratio = best["agent"] / best["fastrl.sb3"]
    print(
        f"  {name} on {env_id}: {steps / best['fastrl.sb3']:,.0f} steps/s, {ratio:.2f}x the"
        f" agent's{harness.verdict(ratio, LEAST_RATIO)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="0 skips the tutorial")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peer", action="store_true", help="also run it on Stable-Baselines3")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    harness.hold_to_one_core()
    harness.start("fastrl.sb3")
    print("\nWith an id as env, at Stable-Baselines3's defaults")
    for name, env_id, steps in WITH_AN_ID:
        with_an_id(name, env_id, steps, clock)
    if arguments.steps and (stable_baselines3 := harness.peer("stable_baselines3")):
        for library in [fastrl.sb3, stable_baselines3][: 1 + arguments.peer]:
            tutorial(library, arguments.steps, arguments.seed, clock)


if __name__ == "__main__":
    main()
