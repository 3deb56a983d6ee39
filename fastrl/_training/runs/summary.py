"""How a run describes itself: its opening lines, its config and its summary."""

import platform
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

from fastrl._config.fields import plain_settings
from fastrl._config.run import RunSettings
from fastrl._envs.factory import EnvFactory
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._models.modules.mlp import Mlp
from fastrl._models.modules.recurrent import Recurrent
from fastrl._training.evaluation import Evaluation
from fastrl._training.internals import AgentInternals
from fastrl._utils.errors import counted
from fastrl._version import __version__

# These settings belong to one call, so a config that is used again must not repeat them.
_OF_THIS_CALL = ("run_dir", "resume", "quiet")


def versions() -> dict[str, str]:
    return {
        "fastrl": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "gymnasium": gymnasium.__version__,
    }


def _shape_of(part: nn.Module) -> str:
    if isinstance(part, Recurrent):
        return f"{part.kind} {part.size}"
    if not isinstance(part, Mlp):
        return type(part).__name__
    activation = part.activations[0]
    sizes = "-".join(map(str, part.sizes))
    words = [sizes] if activation == "none" else [sizes, activation]
    if part.norms:
        words.append("with layer norm")
    if part.blocks is not None:
        words.append(f"and {counted(len(part.blocks) - 1, 'residual block')}")
    return " ".join(words)


def _describe_task(task_spec: TaskSpec) -> Iterator[str]:
    words = {
        "action masks": task_spec.masks,
        f"a privileged state of {task_spec.state_space}": task_spec.state_space is not None,
        f"rewards of {task_spec.rewards} components": task_spec.rewards > 1,
        f"{task_spec.agents} agents share the policy": task_spec.agents > 1,
        "self-play, evaluated against random moves": task_spec.self_play,
        "images, kept as bytes": task_spec.images,
    }
    return (text for text, holds in words.items() if holds)


def opening_lines(agent: AgentInternals) -> Iterator[str]:
    backend, envs = agent.backend, agent.require_env_factory()
    if backend.comm.size > 1:
        yield f"{backend.comm.describe()}; each has {counted(agent.settings.n_envs, 'environment')}"
    why = f": {backend.device_reason}" if backend.device_reason else ""
    yield f"device {backend.device}, threads {backend.threads}{why}"
    yield f"env_backend {envs.backend}: {envs.reason}"
    yield f"net_backend {backend.net}: {backend.net_reason}"
    paths = agent.trainer.describe_backend(envs)
    yield f"collector {paths['collector']}, update {paths['update']}"
    yield from paths["fallbacks"]
    if found := list(_describe_task(agent.policy.task_spec)):
        yield f"task: {'; '.join(found)}"
    networks = agent.policy.networks
    parts = [f"{n} {_shape_of(p)}" for net in networks for n, p in net.module.named_children()]
    if agent.policy.linear_baseline is not None:
        parts.append("a linear baseline")
    count = sum(len(network.parameters) for network in networks)
    yield f"network: {', '.join(parts)}; {count:,} trainable parameters"


def resolved_config(agent: AgentInternals, run: RunSettings, workers: int | None) -> dict[str, Any]:
    backend, s = agent.backend, agent.settings
    return {
        "algo": agent.algo,
        **({} if agent.env_id is None else {"env": agent.env_id}),
        "workers": workers,
        **{name: value for name, value in plain_settings(run).items() if name not in _OF_THIS_CALL},
        **plain_settings(s),
        **s.resolved(),
        # This leaves out the index of the GPU that this rank took, or every rank would be given
        # that GPU.
        "device": str(backend.device) if ":" in agent.settings.device else backend.device.type,
        "threads": backend.threads,
        "env_backend": agent.require_env_factory().backend,
        "net_backend": backend.net,
    }


def make_summary(
    agent: AgentInternals,
    counters: Mapping[str, Any],
    ending: str,
    wall_seconds: float,
    evaluation: Evaluation | None,
    evaluated_in: EnvFactory | None,
) -> dict[str, Any]:
    """`counters` are those of the last checkpoint."""
    backend, envs, seconds = agent.backend, agent.require_env_factory(), counters["seconds"]
    return {
        "algo": agent.algo,
        "env": envs.id or envs.name,
        **agent.trainer.describe_backend(envs),
        "threads": backend.threads,
        "workers": backend.comm.size,
        "seed": agent.settings.seed,
        "ended_by": ending,
        "timesteps": counters["timesteps"],
        "wall_seconds": wall_seconds,
        "train_seconds": seconds,
        "collect_seconds": counters["collect_seconds"],
        "update_seconds": seconds - counters["collect_seconds"],
        "communication_seconds": counters["communication_seconds"],
        "steps_per_second": counters["timesteps"] / seconds if seconds else None,
        "eval_return_mean": evaluation and evaluation.mean,
        "eval_return_std": evaluation and evaluation.std,
        "eval_return_ci95": evaluation and evaluation.confidence_interval,
        "eval_episodes": len(evaluation.returns) if evaluation else 0,
        "eval_env": evaluated_in and (evaluated_in.id or evaluated_in.name),
        "eval_env_backend": evaluated_in and evaluated_in.backend,
        "versions": versions(),
    }
