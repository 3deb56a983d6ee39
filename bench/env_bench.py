"""Times `step` of each native environment against EnvPool's: 256 instances, one thread."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import harness
import landers
import numpy as np

import fastrl
from fastrl._envs.native.registry import GYMNASIUM_EQUIVALENTS

N_ENVS, BAR = 256, 10
# The warm-up spreads the instances over all stages of an episode.
WARM_UP_STEPS, ROUNDS, STEPS_PER_ROUND = 300, 6, 100
LANDER_POLICIES = {
    "random": landers.random_policy,
    "landing": landers.heuristic_policy,
    "scraping": landers.scraping_policy,
}


def sampling_policy(env_id: str) -> landers.Policy:
    space = fastrl.envs.make(env_id, N_ENVS).action_space
    space.seed(0)
    return lambda observations: space.sample()


def check(env_id: str) -> None:
    both = [fastrl.envs.make(env_id, 8, backend) for backend in ("native", "gymnasium")]
    for envs in both:
        envs.reset(seed=0)
    for _ in range(40):
        actions = both[0].action_space.sample()
        ours, theirs = (envs.step(actions)[0] for envs in both)
        harness.check(f"the native {env_id}", ours, theirs, 1e-4)


class Runner:
    """Times the environments' `step` alone, and not the policy that drives them."""

    def __init__(self, envs: Any, observations: np.ndarray, policy: landers.Policy) -> None:
        self.envs, self.observations, self.policy = envs, observations, policy
        self.run(WARM_UP_STEPS)

    def run(self, steps: int) -> float:
        seconds = 0.0
        for _ in range(steps):
            actions = self.policy(self.observations)
            started = time.perf_counter()
            self.observations = self.envs.step(actions)[0]
            seconds += time.perf_counter() - started
        return seconds / (steps * N_ENVS)


def compare(envpool: Any, env_id: str, label: str, policy: Callable[[str], landers.Policy]) -> None:
    native = fastrl.envs.make(env_id, N_ENVS, "native")
    runners = [Runner(native, native.reset(seed=0)[0], policy(env_id))]
    if envpool:
        pool = envpool.make(env_id, env_type="gymnasium", num_envs=N_ENVS, num_threads=1, seed=0)
        runners.append(Runner(pool, pool.reset()[0], policy(env_id)))
    # The cost follows what the landers are doing, so every round counts, not just the best.
    rounds = [[runner.run(STEPS_PER_ROUND) for runner in runners] for _ in range(ROUNDS)]
    ours, *theirs = np.mean(rounds, axis=0)
    line = f"{env_id:<26}{label:<10}{ours * 1e9:8,.0f} ns a step"
    for seconds in theirs:
        ratio = seconds / ours
        line += f"  EnvPool {seconds * 1e9:8,.0f} ns {ratio:7.1f}x{harness.verdict(ratio, BAR)}"
    print(line, flush=True)


def main() -> None:
    harness.start(f"Native environments: {N_ENVS} copies, one thread")
    warnings.filterwarnings("ignore", ".*(precision lowered|out of date)")
    envpool = harness.peer("envpool")
    for env_id in GYMNASIUM_EQUIVALENTS:
        check(env_id)
        policies = LANDER_POLICIES if "Lander" in env_id else {"random": sampling_policy}
        for label, policy in policies.items():
            compare(envpool, env_id, label, policy)


if __name__ == "__main__":
    main()
