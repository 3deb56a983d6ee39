"""How time grows with the environments and the steps, and memory with the steps."""

import resource
import sys
import tempfile
from functools import partial
from typing import Any

import harness

import fastrl

SETTINGS = {"preset": False, "n_steps": 64, "batch_size": 512, "n_epochs": 2, "threads": 1}


def train(env: str, n_envs: int, rollouts: int) -> None:
    """Builds and runs an agent. Its learning rate is 0, so all rollouts see similar episodes."""
    agent = fastrl.PPO(env, n_envs=n_envs, learning_rate=0, **SETTINGS)
    agent.learn(rollouts * n_envs * SETTINGS["n_steps"])


def peak_mebibytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def watch_memory() -> None:
    """Prints the peak memory of a whole run, with its logs and checkpoints."""
    marks = [10**6, 10**7, 10**8]

    def show(run: Any, report: dict[str, Any]) -> None:
        if marks and report["timesteps"] >= marks[0]:
            print(f"peak memory after {marks.pop(0):,} steps: {peak_mebibytes():.1f} MiB")

    agent = fastrl.PPO("CartPole-v1", n_envs=256, total_timesteps=marks[-1], **SETTINGS)
    with tempfile.TemporaryDirectory() as folder:
        fastrl.train(agent, show, run_dir=folder, quiet=True)


def main() -> None:
    harness.start(f"Scaling of native training, {SETTINGS}")
    # This comes first, because the peak covers the whole life of the process.
    watch_memory()

    for env in ("CartPole-v1", "LunarLander-v3"):
        sizes = {"256 environments, 4 rollouts": (256, 4), "environments": (2560, 4)}
        sizes["steps"] = (256, 40)
        seconds = harness.race({n: partial(train, env, *size) for n, size in sizes.items()}, 5)
        (label, base), *others = seconds.items()
        print(f"\n{env}, {label}: {base:.3f} s")
        for name, time in others:
            ratio = time / base
            print(f"  10x the {name}: {ratio:.1f}x{harness.verdict(ratio, 11, at_most=True)}")


if __name__ == "__main__":
    main()
