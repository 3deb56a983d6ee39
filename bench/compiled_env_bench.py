"""PPO on CartPole written as a `CompiledEnv`, against the native CartPole, on one core.

It also times how long the environment takes to get ready in a new process, with an empty cache and
with a full one. That includes importing Numba. All times are CPU time.
"""

import math
import os
import subprocess
import sys
import tempfile
import time

import gymnasium
import harness
import numpy as np
from gymnasium.spaces import Discrete

import fastrl
from fastrl._config.preset_tables import PRESETS

GRAVITY, PUSH, TIME_STEP = 9.8, 10.0, 0.02
POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
POLE_MOMENT = POLE_MASS * HALF_LENGTH
TRACK_END, FALLEN_ANGLE = 2.4, 24 * math.pi / 360
TIMESTEPS, ROUNDS = 32_768, 15


class CartPole(fastrl.envs.CompiledEnv):
    observation_space = gymnasium.make("CartPole-v1").observation_space
    action_space = Discrete(2)
    max_episode_steps = 500

    position: float
    speed: float
    angle: float
    spin: float

    def reset_state(self, rng: np.random.Generator) -> None:
        self.position, self.speed, self.angle, self.spin = rng.uniform(-0.05, 0.05, size=4)

    def step_state(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        push = PUSH if action == 1 else -PUSH
        sine, cosine = math.sin(self.angle), math.cos(self.angle)
        drive = (push + POLE_MOMENT * self.spin**2 * sine) / TOTAL_MASS
        spin_rate = (GRAVITY * sine - cosine * drive) / (
            HALF_LENGTH * (4 / 3 - POLE_MASS * cosine**2 / TOTAL_MASS)
        )
        speed_rate = drive - POLE_MOMENT * spin_rate * cosine / TOTAL_MASS
        self.position += TIME_STEP * self.speed
        self.speed += TIME_STEP * speed_rate
        self.angle += TIME_STEP * self.spin
        self.spin += TIME_STEP * spin_rate
        return 1.0, abs(self.position) > TRACK_END or abs(self.angle) > FALLEN_ANGLE

    def observe(self) -> tuple[float, float, float, float]:
        return self.position, self.speed, self.angle, self.spin


def check_episodes() -> None:
    """The compiled class must play the episodes of the native CartPole and of Gymnasium's."""
    actions = np.random.default_rng(0).integers(2, size=(500, 8))

    def play(env: object, backend: str) -> np.ndarray:
        envs = fastrl.envs.make(env, 8, backend)
        envs.reset(seed=0)
        return np.array([np.column_stack(envs.step(batch)[:4]) for batch in actions])

    compiled = play(CartPole, "numba")
    for backend in ("native", "gymnasium"):
        harness.check("the compiled CartPole", compiled, play("CartPole-v1", backend), 1e-6)


def compare_training(title: str, settings: dict[str, object]) -> None:
    agents = {
        name: fastrl.PPO(env, preset=False, seed=0, device="cpu", threads=1, **settings)
        for name, env in (("CompiledEnv", CartPole), ("native", "CartPole-v1"))
    }
    weights = []
    for agent in agents.values():
        assert agent.backend["collector"] == "fused"
        next(iter(agent.iterate(TIMESTEPS)))
        weights.append(np.concatenate([x.numpy().ravel() for x in agent.state_dict().values()]))
    harness.check("the weights after an update", *weights, 1e-4)

    best = dict.fromkeys(agents, math.inf)
    for _ in range(ROUNDS):
        for name, agent in agents.items():
            started = time.process_time()
            agent.learn(TIMESTEPS)
            best[name] = min(best[name], time.process_time() - started)
    print(f"\n{title}")
    for name, seconds in best.items():
        print(f"  {name:<16}{TIMESTEPS / seconds:12,.0f} steps/s")
    share = 100 * best["native"] / best["CompiledEnv"]
    print(f"  {share:.0f}% of the native rate{harness.verdict(share, 80, unit='%')}")


def seconds_until_ready() -> float:
    fastrl.PPO("CartPole-v1", device="cpu")  # This pays for what any agent needs.
    started = time.process_time()
    agent = fastrl.PPO(CartPole, device="cpu")
    assert agent.backend["env_backend"] == "numba"
    return time.process_time() - started


def time_getting_ready() -> None:
    print("\nReady in a new process")
    with tempfile.TemporaryDirectory() as cache:
        variables = {**os.environ, "NUMBA_CACHE_DIR": cache}
        for name, bar in (("compiling", 5), ("from the cache", 1)):
            command = [sys.executable, __file__, "--ready"]
            seconds = float(subprocess.check_output(command, env=variables))
            verdict = harness.verdict(seconds, bar, at_most=True, unit=" s")
            print(f"  {name:<16}{seconds:12.2f} s{verdict}")


def main() -> None:
    harness.hold_to_one_core()
    harness.start("PPO on CartPole as a CompiledEnv")
    check_episodes()
    compare_training("With the CartPole preset", dict(PRESETS["ppo"]["CartPole-v1"].settings))
    compare_training("With the defaults", {})
    time_getting_ready()


if __name__ == "__main__":
    if sys.argv[1:] == ["--ready"]:
        print(seconds_until_ready())
    else:
        main()
