"""The time that default logs and checkpoints add to training the lander's preset, on one thread."""

import statistics
import tempfile
import time

import harness

import fastrl
from fastrl._config.presets import find_preset

ENV, RUNS = "LunarLander-v3", 7


def added_share() -> float:
    """The overhead of `train` relative to the same run's training time, so that noise cancels."""
    agent = fastrl.PPO(ENV, threads=1, total_timesteps=find_preset("ppo", ENV, {}).timesteps)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        started = time.perf_counter()
        summary = fastrl.train(agent, run_dir=folder, eval_episodes=0, quiet=True)
        return (time.perf_counter() - started) / summary["train_seconds"] - 1


def main() -> None:
    harness.start(f"Logs and checkpoints of {ENV}'s preset, written in the working folder")
    shares = [100 * added_share() for _ in range(RUNS)]
    median = statistics.median(shares)
    verdict = harness.verdict(median, 5, at_most=True, unit="%")
    print(f"  median {median:.1f}%, from {min(shares):.1f}% to {max(shares):.1f}%{verdict}")


if __name__ == "__main__":
    main()
