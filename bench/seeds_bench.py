"""`fastrl train --seeds` on the lander, on two cores: its speed from start to exit, and its memory.

The speed is compared with the training rate of a single run on one core, which leaves out that
run's start-up and its files. The memory is compared between 32 and 320 short runs. It needs Linux.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from harness import start, verdict

FLAGS = "--env LunarLander-v3 --device cpu --eval-episodes 0 --quiet"
SEEDS, CORES, SPEED_BAR, MOST_GROWTH, LEAST_RETURN = 32, 2, 1.8, 1.1, 200
SHORT = "--total-timesteps 12288"


class Result(NamedTuple):
    seconds: float
    peak_bytes: int
    """The most memory that the command and its workers have held together."""
    runs: list[dict[str, Any]]
    summary: dict[str, Any]


def resident_bytes(pid: int) -> int:
    """That of a process and its children. Memory that they share is counted for each."""
    with contextlib.suppress(OSError):
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return pages * os.sysconf("SC_PAGE_SIZE") + sum(resident_bytes(int(c)) for c in children)
    return 0


def train(flags: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fastrl", "train", *f"{FLAGS} {flags}".split()]
        started, peak = time.perf_counter(), 0
        with subprocess.Popen([*command, "--run-dir", folder]) as process:
            while process.poll() is None:
                peak = max(peak, resident_bytes(process.pid))
                time.sleep(0.05)
        seconds = time.perf_counter() - started
        if process.returncode:
            raise SystemExit(f"the command failed with status {process.returncode}")
        files = [Path(folder, "summary.json"), *Path(folder).glob("seed_*/summary.json")]
        summary, *runs = (json.loads(file.read_text()) for file in files)
    return Result(seconds, peak, runs, summary)


def one_cores_rate() -> float:
    return fmean(train(f"--seed {n} --threads 1").summary["steps_per_second"] for n in range(2))


def measure_speed(seeds: int) -> None:
    before, group, after = one_cores_rate(), train(f"--seeds 0-{seeds - 1}"), one_cores_rate()
    if not group.summary["mean"] > LEAST_RETURN:
        raise SystemExit(f"the runs have not learnt: they score {group.summary['mean']:.0f}")
    alone, rate = (before + after) / 2, sum(run["timesteps"] for run in group.runs) / group.seconds
    bar = verdict(rate / alone, SPEED_BAR if seeds == SEEDS else None)
    print(f"  one run trains at {alone:,.0f} steps/s ({before:,.0f} before, {after:,.0f} after)")
    print(f"  {seeds} seeds: {group.seconds:.1f} s, {rate:,.0f} steps/s, {rate / alone:.2f}x{bar}")
    # These two say whether any shortfall is the machine's or fastrl's.
    beside = fmean(run["steps_per_second"] for run in group.runs)
    busy = sum(run["train_seconds"] for run in group.runs) / (CORES * group.seconds)
    print(f"  beside another, a run trains at {beside / alone:.0%} of its rate alone")
    print(f"  the cores spend {busy:.1%} of the time on training")
    print(
        f"  mean return {group.summary['mean']:.0f}, peak memory {group.peak_bytes / 2**20:.0f} MiB"
    )


def measure_memory(seeds: int) -> None:
    few, many = (
        train(f"--seeds 0-{count - 1} {SHORT}").peak_bytes for count in (seeds, 10 * seeds)
    )
    bar = verdict(many / few, MOST_GROWTH, at_most=True)
    print(f"  short runs: {few / 2**20:.0f} MiB for {seeds} seeds, and", end=" ")
    print(f"{many / 2**20:.0f} MiB for {10 * seeds}: {many / few:.2f}x{bar}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--only", choices=("speed", "memory"))
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:CORES]
    if len(cores) < CORES:
        raise SystemExit(f"this needs {CORES} cores")
    os.sched_setaffinity(0, cores)
    start(f"fastrl train {FLAGS} --seeds 0-{args.seeds - 1}")
    if args.only != "memory":
        measure_speed(args.seeds)
    if args.only != "speed":
        measure_memory(args.seeds)


if __name__ == "__main__":
    main()
