"""Run folders that are written by hand, so that a test knows every figure in them."""

import json
from pathlib import Path

from fastrl._config.files import format_config


def write_run(path, final, *, seed=0, curve=None, ended_by="total_timesteps", **config):
    """The run has a report every 100 steps and 2 seconds, with the returns of `curve`."""
    path, curve = Path(path), [0, final] if curve is None else curve
    path.mkdir(parents=True)
    steps = 100 * len(curve)
    defaults = {"algo": "ppo", "env": "CartPole-v1", "eval_episodes": 10, "total_timesteps": steps}
    config = defaults | config | {"seed": seed}
    (path / "config.toml").write_text(format_config(config))
    reports = [
        {"timesteps": 100 * n, "seconds": 2.0 * n, "episodes": 20 * n, "episode_return": score}
        for n, score in enumerate(curve, 1)
    ]
    (path / "metrics.jsonl").write_text("".join(json.dumps(report) + "\n" for report in reports))
    summary = {"ended_by": ended_by, "timesteps": steps, "wall_seconds": 1.5}
    summary["eval_return_mean"] = final if config["eval_episodes"] else None
    if ended_by is not None:
        (path / "summary.json").write_text(json.dumps(summary))


def write_runs(folder, finals, **config):
    for seed, final in enumerate(finals):
        write_run(Path(folder, f"seed_{seed}"), float(final), seed=seed, **config)


def mark_as_group(folder, seeds, failed=()):
    Path(folder, "group.toml").write_text(format_config({"seeds": list(seeds)}))
    summary = {"seeds": list(seeds), "wall_seconds": 7.0, "failed": {str(s): "" for s in failed}}
    Path(folder, "summary.json").write_text(json.dumps(summary))
