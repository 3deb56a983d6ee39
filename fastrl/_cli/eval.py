"""`fastrl eval`."""

import json
from pathlib import Path

from fastrl._cli.commands import EvalSettings
from fastrl._cli.load_agent import load_with_env
from fastrl._training.agent import internals_of
from fastrl._training.evaluation import describe, evaluate


def run(source: str, settings: EvalSettings) -> None:
    agent = load_with_env(Path(source), settings)
    env_factory = internals_of(agent).require_env_factory().original
    result = evaluate(
        agent,
        env_factory,
        settings.episodes,
        settings.n_envs,
        settings.seed,
        deterministic=settings.deterministic,
    )
    if not settings.json:
        actions = "deterministic" if settings.deterministic else "sampled"
        print(
            f"{env_factory.name} on {env_factory.backend}, {actions} actions,"
            f" after {agent.num_timesteps:,} steps"
        )
        print(describe(result))
        print(
            f"returns from {result.returns.min():.1f} to {result.returns.max():.1f};"
            f" mean length {result.lengths.mean():.1f}"
        )
        return
    summary = {
        "env": env_factory.name,
        "env_backend": env_factory.backend,
        "timesteps": agent.num_timesteps,
        "deterministic": settings.deterministic,
        "seed": settings.seed,
        "episodes": settings.episodes,
        "mean": result.mean,
        "std": result.std,
        "ci95": result.confidence_interval,
        "returns": result.returns.tolist(),
        "lengths": result.lengths.tolist(),
    }
    print(json.dumps(summary))
