"""What each algorithm reaches over several seeds: its presets, and published MuJoCo settings.

It writes table.md and learning curves into --folder. Stop it at any time, and the same command
goes on from each run's last checkpoint. Runs go side by side, on one thread each.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from threading import Event
from typing import NamedTuple

import numpy as np

from fastrl._cli.main import main as fastrl
from fastrl._config.preset_tables import GPU_PRESETS, PRESETS
from fastrl._training.evaluation import margin_of_error
from fastrl._training.runs.run_dir import read_metrics
from fastrl._utils.resources import usable_cpus

_MUJOCO = "--no-preset --total-timesteps 1e6"
_MILLION_STEPS = "--total-timesteps 999424"  # The most whole rollouts that stay within a million.
# CleanRL's value loss has a factor of 1/2, besides its coefficient of 0.5.
CLEANRL = (
    f"{_MUJOCO} --n-envs 1 --n-steps 2048 --learning-rate lin_3e-4 --clip-range-vf 0.2"
    " --vf-coef 0.25 --normalize-obs --normalize-reward --reward-clip 10"
)
SPINNING_UP = (
    f"--algo trpo {_MUJOCO} --n-envs 1 --n-steps 4000 --net-arch 64 32 --log-std-init -0.5"
    " --gae-lambda 0.97 --cg-max-steps 10 --batch-size none --n-critic-updates 80"
    " --value-target reward_to_go"
)


class Row(NamedTuple):
    label: str
    env: str
    goal: float
    flags: str
    seeds: range = range(5)
    score: str = "eval_return_mean"
    """Published figures use `episode_return` instead: the mean of the last training episodes."""

    def run_dir(self, folder: Path, seed: int) -> Path:
        return folder / self.env / f"{self.label.replace(' ', '_')}_{seed}"


class Result(NamedTuple):
    steps: int
    score: float
    seconds: float
    curve: list[float | None]
    """The mean of the last 100 training episodes, after each update."""


def flags_of(preset: str) -> str:
    return f"--variant {preset}" if preset in ("kl_penalty", "ewma") else f"--algo {preset}"


def locomotion_row(label: str, env: str, goal: float, flags: str, seeds: range) -> Row:
    return Row(label, env, goal, f"{flags} --eval-episodes 20", seeds, "episode_return")


def gpu_preset_row(algo: str, env: str) -> Row:
    """A GPU preset's row. It trains on the CPU like the others, so its settings become flags."""
    preset = GPU_PRESETS[algo][env]
    flags = [f"--algo {algo} --no-preset --total-timesteps {preset.timesteps}"]
    for name, value in preset.settings.items():
        flag = f"--{name.replace('_', '-')}"
        flags.append(flag if value is True else f"{flag} {value}")
    seeds = range(10 if (algo, env) == ("ppo", "LunarLander-v3") else 5)
    return Row(f"{algo} for a GPU", env, GOALS[env], " ".join(flags), seeds)


# Gymnasium's thresholds. It has none for the pendulum.
GOALS = {
    "CartPole-v1": 475,
    "Pendulum-v1": -200,
    "Acrobot-v1": -100,
    "MountainCar-v0": -110,
    "MountainCarContinuous-v0": 90,
    "LunarLander-v3": 200,
    "LunarLanderContinuous-v3": 200,
}
CLEANRL_PPO = {"Hopper-v4": 2383, "HalfCheetah-v4": 1443, "Walker2d-v4": 2288}
# Tianshou's published returns, each with three seeds that the preset's tuning never saw.
TIANSHOU = [
    ("ppo", "Hopper", 2609, range(3, 6)),
    ("ppo", "HalfCheetah", 5784, range(6, 9)),
    ("ppo", "Walker2d", 3589, range(3, 6)),
    ("trpo", "Hopper", 2046, range(3, 6)),
    ("trpo", "HalfCheetah", 4471, range(3, 6)),
    ("trpo", "Walker2d", 3827, range(3, 6)),
]
ROWS = [
    *(
        locomotion_row("ppo as CleanRL", env, goal, CLEANRL, range(3))
        for env, goal in CLEANRL_PPO.items()
    ),
    locomotion_row("trpo as Spinning Up", "Hopper-v4", 1200, SPINNING_UP, range(3)),
    *(
        locomotion_row(algo, f"{task}-v4", goal, f"--algo {algo} {_MILLION_STEPS}", seeds)
        for algo, task, goal, seeds in TIANSHOU
    ),
    # SAC's goal is CleanRL's return, and the next two are Gymnasium's thresholds.
    locomotion_row("sac", "HalfCheetah-v4", 9635, "--algo sac", range(3)),
    locomotion_row("ppo", "Ant-v5", 6000, "--algo ppo", range(3)),
    locomotion_row("ppo", "BipedalWalker-v3", 300, "--algo ppo", range(3, 6)),
    *(
        Row(name, env, goal, flags_of(name))
        for env, goal in GOALS.items()
        for name, presets in PRESETS.items()
        if env in presets
    ),
    *(gpu_preset_row(algo, env) for env in GOALS for algo in GPU_PRESETS),
]


def result(row: Row, run: Path, seed: int) -> Result:
    """Reads a run's result, after training it if it is unfinished."""

    def summary() -> dict:
        path = run / "summary.json"
        return json.loads(path.read_text()) if path.exists() else {}

    if summary().get("eval_return_mean") is None:
        fresh = f"--env {row.env} --seed {seed} --device cpu {row.flags} --run-dir"
        flags = "--resume" if (run / "config.toml").exists() else fresh
        if status := fastrl(["train", "--quiet", "--threads", "1", *flags.split(), str(run)]):
            raise SystemExit(status)
    reports = read_metrics(run)
    facts = summary() | reports[-1]
    curve = [report["episode_return"] for report in reports]
    return Result(facts["timesteps"], facts[row.score], facts["train_seconds"], curve)


_stopped = Event()


def result_unless_stopped(row: Row, run: Path, seed: int) -> Result:
    """The pool cannot cancel what it has queued for a worker, so the worker must refuse it."""
    if _stopped.is_set():
        raise SystemExit(1)
    _stopped.set()
    found = result(row, run, seed)
    _stopped.clear()
    return found


def line(row: Row, results: list[Result]) -> str:
    scores = np.array([result.score for result in results])
    margin = margin_of_error(scores.std(ddof=1), len(scores))
    best_point = ""
    if row.score == "episode_return":
        mean_curve = np.array([result.curve for result in results], dtype=float).mean(axis=0)
        best_point = f"{np.nanmax(mean_curve):.0f}"
    cells = (
        row.env,
        row.label,
        f"{results[0].steps:,}",
        f"{row.goal:g}",
        best_point,
        f"{scores.mean():.0f} ± {margin:.0f}",
        f"{scores.min():.0f}",
        f"{np.mean([result.seconds for result in results]):.1f} s",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only rows whose label or environment has one")
    parser.add_argument("--folder", type=Path, default=Path("runs/returns"))
    given = parser.parse_args()
    rows = [r for r in ROWS if any(w in f"{r.label} {r.env}" for w in given.words or [""])]
    columns = "Environment | Algorithm | Steps | Goal | Best point | Mean | Lowest seed | Training"
    table = [f"| {columns} |", "|---" * 8 + "|"]
    print(*table, sep="\n")
    pool = ProcessPoolExecutor(usable_cpus(), get_context("spawn"))
    try:
        jobs = [
            [
                pool.submit(result_unless_stopped, row, row.run_dir(given.folder, s), s)
                for s in row.seeds
            ]
            for row in rows
        ]
        for row, row_jobs in zip(rows, jobs, strict=True):
            table.append(line(row, [job.result() for job in row_jobs]))
            print(table[-1], flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    (given.folder / "table.md").write_text("\n".join(table) + "\n")
    for env in dict.fromkeys(row.env for row in rows):
        runs = [r.run_dir(given.folder, s) for r in rows if r.env == env for s in r.seeds]
        if status := fastrl(["plot", *map(str, runs), "-o", str(given.folder / f"{env}.png")]):
            raise SystemExit(status)


if __name__ == "__main__":
    main()
