"""Whether PPO solves the tasks of examples/hard_tasks.py, and fails without each one's feature.

Runs go side by side, on one thread each.
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import fastrl
from fastrl._utils.resources import usable_cpus

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from hard_tasks import TASKS, make

GAMES = 1000


class Strict(gymnasium.Wrapper):
    """Fails on an action that the latest mask forbids."""

    def reset(self, **options: Any) -> Any:
        result = super().reset(**options)
        self.mask = result[1]["action_mask"]
        return result

    def step(self, action: Any) -> Any:
        if not self.mask[action]:
            raise SystemExit(f"the action {action} is illegal")
        result = super().step(action)
        self.mask = result[4]["action_mask"]
        return result


def run(name: str, changes: dict[str, Any] | None, seed: int) -> tuple[float, float, float]:
    """Returns the mean return, the fraction of negative returns, and the seconds of training.

    `changes` overrides the task's settings. With None, the untrained policy is evaluated.
    """
    task = TASKS[name]
    agent, started = make(task, seed=seed, **changes or {}), time.perf_counter()
    if changes is not None:
        agent.learn(task.steps)
    seconds, episodes = time.perf_counter() - started, GAMES if name == "self-play" else 100
    env = (lambda: Strict(gymnasium.make(task.env))) if name == "masks" and not changes else None
    result = fastrl.evaluate(agent, env, episodes, 25, deterministic=changes is not None)
    return result.mean, float((result.returns < 0).mean()), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="only these")
    parser.add_argument("--seeds", type=int, default=4)
    given = parser.parse_args()
    print("| Task | Steps | Mean | Lowest seed | Training | Without, best seed | Chance |")
    print("|---" * 7 + "|")
    with ProcessPoolExecutor(usable_cpus(), get_context("spawn")) as pool:
        for name in given.tasks or TASKS:
            task = TASKS[name]
            solved, without, chance = (
                np.array(list(pool.map(partial(run, name, changes), range(seeds))))
                for changes, seeds in (
                    ({}, given.seeds),
                    (task.without, given.seeds * (task.without is not None)),
                    (None, 2),
                )
            )
            cells = [f"{x:.2f}" for x in (solved[:, 0].mean(), solved[:, 0].min())]
            cells += [
                f"{solved[:, 2].mean():.0f} s",
                f"{without[:, 0].max():.2f}" if len(without) else "",
            ]
            print(f"| {name} | {task.steps:,} | {' | '.join(cells)} | {chance[:, 0].mean():.2f} |")
            if name == "self-play":
                lost = ", ".join(f"{share:.1%}" for share in solved[:, 1])
                print(f"Lost of {GAMES:,} games: {lost}; by chance, {chance[:, 1].mean():.1%}")
            sys.stdout.flush()


if __name__ == "__main__":
    main()
