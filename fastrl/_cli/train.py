"""`fastrl train`: build the agent, train it into a run folder, and evaluate it."""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from fastrl._agent import Agent
from fastrl._agents import AGENTS
from fastrl._cli.info import versions
from fastrl._cli.progress import Display
from fastrl._envs.registry import resolve
from fastrl._errors import FastRLError, log
from fastrl._evaluation import Evaluation, evaluate
from fastrl._run_folder import LAST_CHECKPOINT, RunFolder
from fastrl._settings.presets import NO_PRESET, find_preset
from fastrl._settings.run import RunSettings
from fastrl._settings.schema import plain_settings

_LAUNCHER_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def train(run: RunSettings, settings: dict[str, Any]) -> None:
    for variable in _LAUNCHER_SIZES:
        if os.environ.get(variable, "1") != "1":
            raise FastRLError(
                f"{variable} shows an MPI launch, but this release cannot average gradients over"
                " ranks: each would train alone. Start one process"
            )
    # `module:Id` should find a module in the working folder, as it does under `python -m`.
    if ":" in str(run.env):
        sys.path.append(os.getcwd())
    env_id = resolve(run.env, settings)
    preset = find_preset(run.algo, env_id, settings)
    timesteps = settings.get("total_timesteps") or preset.timesteps
    display = Display(quiet=run.quiet)

    with closing(AGENTS[run.algo](env_id, **{**settings, "total_timesteps": timesteps})) as agent:
        envs = agent._env_source()
        # Found now, so that a missing simulator does not come to light after the training.
        judge = envs.original if run.eval_episodes else None
        path = None if run.run_dir is None else Path(run.run_dir).expanduser()
        folder = RunFolder(path, f"{run.algo}_{env_id}", agent.save)
        folder.write_config(_resolved_config(agent, run, env_id))
        backends = agent._backends
        source = "default settings" if preset is NO_PRESET else "its preset"
        display.say(f"{run.algo} on {env_id} for {timesteps:,} steps, starting from {source}")
        display.say(f"device {backends.device}, threads {backends.threads}")
        display.say(f"env_backend {envs.backend}: {envs.reason}")
        display.say(f"net_backend {backends.net}: {backends.net_reason}")
        display.say(f"run folder: {folder.path}")

        evaluation = None
        try:
            _learn(agent, timesteps, folder, display)
            if judge is not None:
                evaluation = evaluate(agent, episodes=run.eval_episodes, seed=agent._settings.seed)
                display.say(
                    f"evaluation on {judge.backend}: mean return {evaluation.mean:.1f},"
                    f" std {evaluation.std:.1f}, over {run.eval_episodes} episodes"
                )
        finally:
            folder.write_summary(_summary(agent, run, env_id, evaluation))


def _learn(agent: Agent, timesteps: int, folder: RunFolder, display: Display) -> None:
    try:
        with display.progress(timesteps) as show:
            for report in agent.iterate(timesteps):
                folder.record(report)
                show(report)
        folder.checkpoint()
    except KeyboardInterrupt:
        agent.save(folder.path / LAST_CHECKPOINT)
        log.warning("saved %s", folder.path / LAST_CHECKPOINT)
        raise
    display.say(f"trained {agent.num_timesteps:,} steps in {agent._trainer.seconds:.1f} s")


def _resolved_config(agent: Agent, run: RunSettings, env_id: str) -> dict[str, Any]:
    backends = agent._backends
    return {
        "algo": run.algo,
        "env": env_id,
        "eval_episodes": run.eval_episodes,
        **plain_settings(agent._settings),
        "n_steps": agent._trainer.algorithm.rollout_steps,
        "device": str(backends.device),
        "threads": backends.threads,
        "env_backend": agent._env_source().backend,
        "net_backend": backends.net,
    }


def _summary(
    agent: Agent, run: RunSettings, env_id: str, evaluation: Evaluation | None
) -> dict[str, Any]:
    backends, seconds = agent._backends, agent._trainer.seconds
    return {
        "algo": run.algo,
        "env": env_id,
        "env_backend": agent._env_source().backend,
        "net_backend": backends.net,
        "device": str(backends.device),
        "threads": backends.threads,
        "workers": 1,
        "seed": agent._settings.seed,
        "timesteps": agent.num_timesteps,
        "train_seconds": seconds,
        "steps_per_second": agent.num_timesteps / seconds if seconds else None,
        "eval_return_mean": evaluation and evaluation.mean,
        "eval_return_std": evaluation and evaluation.std,
        "eval_episodes": len(evaluation.returns) if evaluation else 0,
        "eval_env_backend": evaluation and agent._env_source().original.backend,
        "versions": versions(),
    }
