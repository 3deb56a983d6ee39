"""`fastrl train` with an environment's preset, as a user runs it, over several seeds.

With --peer, also the RL Zoo's million LunarLander steps, in fastrl and in Stable-Baselines3. That
takes a quarter of an hour or more.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import trainers

ZOO_ROLLOUTS = 62


def run(
    algo: str, env: str, seed: int, threads: int = 1, workers: int = 1
) -> tuple[float, float, float]:
    """The closing evaluation's return, the training's seconds, and the whole process's.

    `algo` may be followed by flags.
    """
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--algo {algo} --env {env} --seed {seed} --threads {threads} --device cpu --quiet"
        flags += f" --workers {workers}"
        started = time.perf_counter()
        command = [sys.executable, "-m", "fastrl", "train", *flags.split(), "--run-dir", folder]
        subprocess.run(command, check=True)
        whole = time.perf_counter() - started
        summary = json.loads((Path(folder) / "summary.json").read_text())
    return summary["eval_return_mean"], summary["train_seconds"], whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="LunarLander-v3")
    parser.add_argument("--algo", default="ppo", help="such as trpo, or 'ppo --variant ewma'")
    parser.add_argument("--seeds", type=int, default=10, help="how many, from 0")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--peer", action="store_true")
    args = parser.parse_args()
    if args.peer and args.env != "LunarLander-v3":
        parser.error("--peer is for LunarLander-v3")

    harness.start(f"{args.algo} on {args.env}, threads {args.threads}, workers {args.workers}")
    results = []
    for seed in range(args.seeds):
        results.append(run(args.algo, args.env, seed, args.threads, args.workers))
        line = "  seed {}: return {:.1f}, training {:.2f} s, process {:.2f} s"
        print(line.format(seed, *results[-1]), flush=True)
    returns, training, whole = np.array(results).T
    print(
        f"return: mean {returns.mean():.1f}, lowest {returns.min():.1f}; mean seconds: training"
        f" {training.mean():.2f}, from process start to exit {whole.mean():.2f}"
    )
    if args.peer:
        seconds = trainers.race(args.env, "native", trainers.ZOO_LANDER, ZOO_ROLLOUTS, 100, bar=50)
        if (theirs := seconds.get("stable_baselines3")) is not None:
            ratio = theirs / training.mean()
            print(f"The preset trains {ratio:.0f}x as fast{harness.verdict(ratio, 100)}")


if __name__ == "__main__":
    main()
