"""Trains the installed RL Zoo's own entries, and compares their returns with its published ones.

The published figures are from the Zoo's benchmark.md. Each is the mean and the standard deviation
over the episodes of a single run, and those of the landers are for version 2. A figure is met if
fastrl's mean over seeds is at most that standard deviation below it.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from zoo_count import train_entry

_CARTPOLE, _ACROBOT, _PENDULUM = "CartPole-v1", "Acrobot-v1", "Pendulum-v1"
_CAR, _CONTINUOUS_CAR = "MountainCar-v0", "MountainCarContinuous-v0"
_LANDER, _CONTINUOUS_LANDER = "LunarLander-v3", "LunarLanderContinuous-v3"
PUBLISHED = {
    "ppo": {
        _CARTPOLE: (500, 0),
        _ACROBOT: (-73.5, 18.2),
        _PENDULUM: (-172.2, 104.2),
        _CAR: (-110.4, 19.5),
        _CONTINUOUS_CAR: (88.3, 2.6),
        _LANDER: (242.1, 31.8),
        _CONTINUOUS_LANDER: (270.9, 32.1),
        "MiniGrid-DoorKey-5x5-v0": (0.9, 0),  # This one is fastrl's own bar.
    },
    "a2c": {
        _CARTPOLE: (500, 0),
        _ACROBOT: (-83.4, 17.2),
        _PENDULUM: (-163.0, 103.2),
        _CAR: (-111.3, 24.1),
        _CONTINUOUS_CAR: (91.2, 0.3),
        _LANDER: (155.8, 80.4),
        _CONTINUOUS_LANDER: (84.2, 145.9),
    },
    "trpo": {
        _CARTPOLE: (500, 0),
        _ACROBOT: (-83.1, 18.6),
        _PENDULUM: (-174.6, 127.6),
        _CAR: (-107.3, 13.2),
        _CONTINUOUS_CAR: (92.5, 0.4),
        _LANDER: (133.2, 112.2),
        _CONTINUOUS_LANDER: (262.4, 21.4),
    },
    "dqn": {
        _CARTPOLE: (500, 0),
        _ACROBOT: (-76.6, 11.8),
        _CAR: (-100.8, 9.9),
        _LANDER: (154.4, 79.2),
    },
    "qrdqn": {
        _CARTPOLE: (500, 0),
        _ACROBOT: (-69.1, 10.0),
        _CAR: (-106.0, 15.5),
        _LANDER: (70.2, 225.5),
    },
    "ddpg": {
        _PENDULUM: (-152.1, 94.3),
        _CONTINUOUS_CAR: (93.5, 0.05),
        _CONTINUOUS_LANDER: (230.2, 92.4),
    },
    "td3": {
        _PENDULUM: (-151.9, 90.2),
        _CONTINUOUS_CAR: (93.5, 0.08),
        _CONTINUOUS_LANDER: (207.5, 67.6),
    },
    "sac": {
        _PENDULUM: (-157.0, 88.7),
        _CONTINUOUS_CAR: (94.7, 1.1),
        _CONTINUOUS_LANDER: (260.4, 65.5),
    },
    "tqc": {_CONTINUOUS_CAR: (63.6, 45.3), _CONTINUOUS_LANDER: (278.0, 25.5)},
}
_FLAGS = "--quiet --threads 1 --device cpu --no-csv --keep-snapshots 0"


def _row(algo: str, env_id: str, seeds: int, episodes: int) -> str:
    returns = []
    for seed in range(seeds):
        flags = f"{_FLAGS} --seed {seed} --eval-episodes {episodes}"
        with tempfile.TemporaryDirectory() as folder:
            if error := train_entry(algo, env_id, flags, Path(folder)):
                return f"| {algo} | {env_id} | | | | does not run: {error} |"
            summary = json.loads(Path(folder, "summary.json").read_text())
        returns.append(summary["eval_return_mean"])
    published, spread = PUBLISHED[algo][env_id]
    mean = np.mean(returns)
    each = ", ".join(f"{value:.4g}" for value in returns)
    verdict = "met" if mean >= published - spread else "missed"
    return f"| {algo} | {env_id} | {published:g} ± {spread:g} | {mean:.4g} | {each} | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--envs", nargs="+", help="by default, all that have a published return")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=100, help="for each final evaluation")
    asked = parser.parse_args()
    print("| Algorithm | Environment | Published | fastrl | Each seed | |\n" + "|---" * 6 + "|")
    for algo in asked.algos:
        for env_id in PUBLISHED[algo]:
            if asked.envs is None or env_id in asked.envs:
                print(_row(algo, env_id, asked.seeds, asked.episodes), flush=True)


if __name__ == "__main__":
    main()
