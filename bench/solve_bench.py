"""`fastrl train` with an environment's preset, as a user runs it, over several seeds, and where its
time goes.

With --peer, also the RL Zoo's million LunarLander steps, in fastrl and in Stable-Baselines3. That
takes a quarter of an hour or more, and draws the learning curves against time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
import trainers

from fastrl._training.runs.run_dir import read_metrics

ZOO_ROLLOUTS, SOLVED = 62, 200
FIRST_SEED = 10  # Seeds 0 to 9 took part in tuning the lander's preset.


class Result(NamedTuple):
    score: float
    """The mean return of the final evaluation."""
    seconds: dict[str, float]
    """The duration of each phase, from process start to exit."""
    curve: trainers.Curve

    @property
    def training(self) -> float:
        return self.seconds["collecting"] + self.seconds["updating"]


def run(flags: list[str]) -> Result:
    """Runs `fastrl train`, and times its phases by when it prints each line."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fastrl", "train", *flags, "--run-dir", folder]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            at = {line.split()[0]: time.perf_counter() - started for line in process.stdout}
        whole = time.perf_counter() - started
        if process.returncode:
            raise SystemExit(process.returncode)
        summary = json.loads((Path(folder) / "summary.json").read_text())
        reports = [r for r in read_metrics(Path(folder)) if r["episode_return"] is not None]
    seconds = {
        "starting": at["run"],
        "collecting": summary["collect_seconds"],
        "updating": summary["update_seconds"],
        "files": at["trained"] - at["run"] - summary["train_seconds"],
        "evaluating": at["evaluation"] - at["trained"],
        "exiting": whole - at["evaluation"],
    }
    curve = [(report["seconds"], report["episode_return"]) for report in reports]
    return Result(summary["eval_return_mean"], seconds, curve)


def in_words(seconds: dict[str, float]) -> str:
    phases = ", ".join(f"{name} {value:.2f}" for name, value in seconds.items())
    return f"{sum(seconds.values()):.2f} s: {phases}"


def draw(lines: dict[str, list[trainers.Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.4, 4), dpi=110, layout="constrained")
    axes = figure.add_subplot(xscale="log", title="PPO on LunarLander-v3, one core")
    for index, (label, curves) in enumerate(lines.items()):
        style = {"color": f"C{index}", "linewidth": 2 if len(curves) == 1 else 0.8}
        for number, curve in enumerate(curves):
            axes.plot(*np.array(curve).T, label=None if number else label, **style)
    axes.axhline(SOLVED, color="grey", linestyle=":", linewidth=1)
    axes.set(xlabel="seconds of training", ylabel="mean return of the last 100 episodes")
    axes.set(xlim=(0.05, None), ylim=(-250, 400))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", ncols=2, fontsize="small", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"wrote {path}")


def against_the_peer(results: list[Result], plot: Path) -> None:
    curves = trainers.race("LunarLander-v3", "native", trainers.ZOO_LANDER, ZOO_ROLLOUTS, 100, 50)
    lines = {
        f"fastrl's preset, {len(results)} seeds": [result.curve for result in results],
        "fastrl, the RL Zoo's settings": [curves["fastrl"]],
    }
    if theirs := curves.get("stable_baselines3"):
        lines["Stable-Baselines3, the RL Zoo's settings"] = [theirs]
        ratio = theirs[-1][0] / np.mean([result.training for result in results])
        print(f"The preset trains {ratio:.0f}x as fast{harness.verdict(ratio, 600)}")
    draw(lines, plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="LunarLander-v3")
    parser.add_argument("--algo", default="ppo", help="such as trpo, or 'ppo --variant ewma'")
    parser.add_argument("--seeds", type=int, default=10, help=f"how many, from {FIRST_SEED}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--plot", type=Path, default=Path("runs/time-to-solve.png"))
    args = parser.parse_args()
    if args.peer and args.env != "LunarLander-v3":
        parser.error("--peer is for LunarLander-v3")

    harness.start(f"{args.algo} on {args.env}, threads {args.threads}, workers {args.workers}")
    flags = f"--algo {args.algo} --env {args.env} --threads {args.threads} --workers {args.workers}"
    results = []
    for seed in range(FIRST_SEED, FIRST_SEED + args.seeds):
        results.append(result := run(f"{flags} --device cpu --seed {seed}".split()))
        print(f"  seed {seed}: return {result.score:.1f}, {in_words(result.seconds)}", flush=True)
    scores = [result.score for result in results]
    means = {name: np.mean([r.seconds[name] for r in results]) for name in result.seconds}
    print(f"return: mean {np.mean(scores):.1f}, lowest {min(scores):.1f}; mean {in_words(means)}")
    if args.peer:
        against_the_peer(results, args.plot)


if __name__ == "__main__":
    main()
