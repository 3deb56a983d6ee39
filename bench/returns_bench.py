"""What each algorithm reaches over several seeds: its presets, and published MuJoCo settings.

It writes table.md and learning curves into --folder. Stop it at any time, and the same command
goes on from each run's last checkpoint. Runs go side by side, on one thread each.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastrl._machine import usable_cpus
from fastrl._run_files import read_metrics
from fastrl._statistics import margin_of_error

FASTRL = [sys.executable, "-m", "fastrl"]
_MUJOCO = "--no-preset --total-timesteps 1e6 --eval-episodes 20"
# Its value loss has a factor of 1/2, besides its coefficient of 0.5.
CLEANRL = (
    f"{_MUJOCO} --n-envs 1 --n-steps 2048 --learning-rate lin_3e-4 --clip-range-vf 0.2"
    " --vf-coef 0.25 --normalize-obs --normalize-reward --reward-clip 10"
)
SPINNING_UP = (
    f"{_MUJOCO} --n-envs 1 --n-steps 4000 --net-arch 64 32 --log-std-init -0.5 --gae-lambda 0.97"
    " --cg-max-steps 10 --batch-size none --n-critic-updates 80 --value-target reward_to_go"
)


class Row(NamedTuple):
    label: str
    env: str
    goal: float
    flags: str
    seeds: int = 5
    score: str = "eval_return_mean"
    """Or episode_return, which published figures are of: that of the last training episodes."""

    def run_dir(self, folder: Path, seed: int) -> Path:
        return folder / self.env / f"{self.label.replace(' ', '_')}_{seed}"


def presets(algos: str, env: str, goal: float) -> list[Row]:
    variants = ("kl_penalty", "ewma")
    return [
        Row(name, env, goal, f"--variant {name}" if name in variants else f"--algo {name}")
        for name in algos.split()
    ]


PUBLISHED = {"Hopper-v4": 2383, "HalfCheetah-v4": 1443, "Walker2d-v4": 2288}
ROWS = [
    *(
        Row("ppo as CleanRL", env, goal, CLEANRL, 3, "episode_return")
        for env, goal in PUBLISHED.items()
    ),
    Row(
        "trpo as Spinning Up", "Hopper-v4", 1200, f"--algo trpo {SPINNING_UP}", 3, "episode_return"
    ),
    *(
        Row("ppo", env, goal, "--eval-episodes 20", 3, "episode_return")
        for env, goal in PUBLISHED.items()
    ),
    *presets("ppo kl_penalty ewma a2c ppg trpo npg acer", "CartPole-v1", 475),
    *presets("ppo trpo npg ddpg td3 sac", "Pendulum-v1", -200),
    *presets("ppo", "Acrobot-v1", -100),
    *presets("ppo", "MountainCar-v0", -110),
    *presets("ppo ddpg", "MountainCarContinuous-v0", 90),
    *presets("ppo kl_penalty ewma ppg trpo acer", "LunarLander-v3", 200),
    *presets("ppo td3 sac", "LunarLanderContinuous-v3", 200),
]


def result(row: Row, run: Path, seed: int) -> tuple[int, float, float]:
    """The steps, the score and the seconds of training. It trains unless that has been done."""

    def summary() -> dict:
        path = run / "summary.json"
        return json.loads(path.read_text()) if path.exists() else {}

    if summary().get("eval_return_mean") is None:
        fresh = f"--env {row.env} --seed {seed} --device cpu {row.flags} --run-dir"
        flags = "--resume" if (run / "config.toml").exists() else fresh
        command = [*FASTRL, "train", "--quiet", "--threads", "1", *flags.split(), str(run)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{run} has stopped: {done.stderr}")
    facts = summary() | read_metrics(run)[-1]
    return facts["timesteps"], facts[row.score], facts["train_seconds"]


def line(row: Row, results: list[tuple[int, float, float]]) -> str:
    steps, scores, seconds = np.array(results).T
    margin = margin_of_error(scores.std(ddof=1), len(scores))
    cells = (row.env, row.label, f"{steps[0]:,.0f}", f"{row.goal:g}")
    cells += (
        f"{scores.mean():.0f} ± {margin:.0f}",
        f"{scores.min():.0f}",
        f"{seconds.mean():.1f} s",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only rows whose label or environment has one")
    parser.add_argument("--folder", type=Path, default=Path("runs/returns"))
    given = parser.parse_args()
    rows = [r for r in ROWS if any(w in f"{r.label} {r.env}" for w in given.words or [""])]
    table = ["| Environment | Algorithm | Steps | Goal | Mean return | Lowest seed | Training |"]
    print(*(table := [*table, "|---" * 7 + "|"]), sep="\n")
    pool = ThreadPoolExecutor(usable_cpus())
    try:
        jobs = [
            [pool.submit(result, row, row.run_dir(given.folder, s), s) for s in range(row.seeds)]
            for row in rows
        ]
        for row, own in zip(rows, jobs, strict=True):
            table.append(line(row, [job.result() for job in own]))
            print(table[-1], flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    (given.folder / "table.md").write_text("\n".join(table) + "\n")
    for env in dict.fromkeys(row.env for row in rows):
        runs = [r.run_dir(given.folder, s) for r in rows if r.env == env for s in range(r.seeds)]
        subprocess.run([*FASTRL, "plot", *runs, "-o", given.folder / f"{env}.png"], check=True)


if __name__ == "__main__":
    main()
