"""Times a whole `fastrl tune` of PPO on Pendulum, from the defaults and without the preset.

The time runs from the command's start to its exit, so it includes the check on unseen seeds.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import start, verdict

from fastrl._utils.resources import usable_cpus

TRIALS, MOST_SECONDS, LEAST_RETURN = 100, 120, -200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=TRIALS)
    parser.add_argument("--seed", type=int, default=0, help="of Optuna's sampler")
    parser.add_argument("--run-dir", type=Path, help="a new folder in which to keep the results")
    args = parser.parse_args()
    if args.run_dir is not None and args.run_dir.exists():
        raise SystemExit(f"{args.run_dir} exists, and a resumed search would take less time")
    start(f"{args.trials} trials of PPO on Pendulum-v1, on {usable_cpus()} cores")

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.run_dir or Path(scratch)
        flags = f"--env Pendulum-v1 --no-preset --device cpu --trials {args.trials} --quiet"
        command = [sys.executable, "-m", "fastrl", "tune", *flags.split(), "--seed", str(args.seed)]
        started = time.perf_counter()
        subprocess.run([*command, "--run-dir", str(folder)], check=True)
        seconds = time.perf_counter() - started
        summary = json.loads((folder / "summary.json").read_text())

    usage, is_full_size = resource.getrusage(resource.RUSAGE_CHILDREN), args.trials == TRIALS
    bar = verdict(seconds, MOST_SECONDS if is_full_size else None, at_most=True, unit=" s")
    print(f"  {seconds:.0f} s, and {usage.ru_utime + usage.ru_stime:.0f} s of CPU time{bar}")
    print(f"  {summary['states']}; the winner scored {summary['search_score']:.0f} in the search")
    returns = summary["returns"]
    bar = verdict(summary["mean"], LEAST_RETURN if is_full_size else None, unit="")
    lowest = min(score for score in returns if score is not None)
    print(f"  {summary['mean']:.0f} on {len(returns)} unseen seeds, lowest {lowest:.0f}{bar}")


if __name__ == "__main__":
    main()
