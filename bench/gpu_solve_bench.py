"""`fastrl train` on the lander with its GPU preset, over ten seeds: how long, and how well."""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import gpu_race
import harness

COMMAND = "fastrl train --algo ppo --env LunarLander-v2"
SECONDS_BAR, RETURN_BAR = 0.5, 260


def train(flags: str) -> dict[str, Any]:
    """Runs the command in this process, which saves loading torch again for every seed."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*f"{COMMAND} {flags} --quiet".split(), "--run-dir", folder]
        try:
            with mock.patch.object(sys, "argv", arguments):
                runpy.run_module("fastrl", run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
        return json.loads((Path(folder) / "summary.json").read_text())


def main() -> None:
    device = gpu_race.start(__doc__, COMMAND)
    seeds, smaller = (10, "") if device == "cuda" else (2, "--eval-episodes 5")
    seconds, scores, problems = [], [], []
    for seed in range(seeds):
        summary = train(f"--device {device} --seed {seed} {smaller}")
        seconds.append(summary["train_seconds"])
        scores.append(summary["eval_return_mean"])
        print(
            f"  seed {seed}: {summary['timesteps']:,} steps in {seconds[-1]:.3f} s,"
            f" return {scores[-1]:.1f} over {summary['eval_episodes']} episodes"
        )
        problems += gpu_race.unfused(summary, device)
        if summary["eval_env_backend"] != "gymnasium":
            problems.append("the evaluation was not on Gymnasium's lander")
    gpu_race.describe(summary)

    # The slowest seed is judged, since only the first starts as cold as a user's command does.
    slowest, score = max(seconds), fmean(scores)
    fast = harness.verdict(slowest, gpu_race.on_gpu(device, SECONDS_BAR), at_most=True, unit=" s")
    good = harness.verdict(score, gpu_race.on_gpu(device, RETURN_BAR), unit="")
    print(f"training: mean {fmean(seconds):.3f} s, slowest {slowest:.3f} s{fast}")
    print(f"return on Gymnasium's lander: lowest {min(scores):.1f}, mean {score:.1f}{good}")
    gpu_race.conclude(problems)


if __name__ == "__main__":
    main()
