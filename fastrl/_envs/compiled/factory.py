"""The factory of compiled instances of a `CompiledEnv`, and what makes one run interpreted."""

import importlib
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from fastrl._envs.compiled.check import open_checked
from fastrl._envs.compiled.env import CompiledEnv
from fastrl._envs.compiled.task import CompiledTask
from fastrl._envs.compiled.vec_env import compiled_bytes
from fastrl._envs.factory import EnvFactory, EnvRequest
from fastrl._envs.gym.factory import GymnasiumFactory
from fastrl._envs.probe import Probe
from fastrl._envs.spaces import ObservationCodec
from fastrl._envs.vec_env import VecEnv
from fastrl._utils.errors import FastRLError, fall_back


class CompiledFactory(EnvFactory):
    backend = "numba"
    reason = "it is a CompiledEnv"

    def __init__(
        self, task: CompiledTask, env_id: str | None, fixed_count: int | None = None
    ) -> None:
        self.fixed_count = fixed_count
        self.task, self.id, self.name, self.spaces = task, env_id, task.name, task.spaces()
        self.has_time_limit = task.max_episode_steps is not None

    def bytes_needed(self, count: int, workers: int) -> int:
        return compiled_bytes(self.task, count, ObservationCodec(self.spaces[0]).size)

    def probe(self, seed: int) -> Probe:
        return Probe(self.name, self.task.copy_of_sample(), self.spaces, seed)

    def make(self, count: int, request: EnvRequest) -> VecEnv:
        codec = request.codec
        needs = {
            "action_masks": codec.task_spec.masks and codec.mask_key is None,
            "state": codec.reads_state and not codec.has_state_key,
        }
        for method, is_needed in needs.items():
            if is_needed and not callable(getattr(self.task.env_class, method, None)):
                raise FastRLError(f"the agent needs {method}(), which {self.name} does not have")
        if codec.task_spec.rewards > 1:
            raise FastRLError(f"the agent takes vector rewards, and {self.name} gives none")
        return open_checked(self.task, count, request.threads, codec)

    @cached_property
    def original(self) -> EnvFactory:
        return _interpreted_factory(self.task, self.id, "it is the interpreted version")


def _interpreted_factory(task: CompiledTask, env_id: str | None, reason: str) -> EnvFactory:
    if env_id is not None:
        return GymnasiumFactory(env_id, task.given_kwargs, task.limit, reason)
    make = task.make_interpreted
    return GymnasiumFactory(make, {}, task.max_episode_steps, reason, [make()])


def _why_numba_is_unusable() -> str | None:
    if os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
        return "NUMBA_DISABLE_JIT is set"
    try:
        importlib.import_module("numba")
    except ImportError as error:
        return f'Numba does not load ({error}): pip install "fastrl-engine[numba]"'
    return None


def _why_not_compiled(task: CompiledTask, settings: Mapping[str, Any]) -> str | None:
    if settings.get("env_workers"):
        return "env_workers asks for processes"
    if settings.get("env_wrapper"):
        return "env_wrapper puts Python code around it"
    if task.kwargs.get("render_mode") == "human":
        return "it renders each step"
    if task.spec is not None and task.spec.additional_wrappers:
        return "it is registered with wrappers"
    for name in ("reset", "step"):
        if getattr(task.env_class, name) is not getattr(CompiledEnv, name):
            return f"it overrides {name}, which compiled code does not call"
    return _why_numba_is_unusable()


def compiled_env_factory(
    task: CompiledTask, env_id: str | None, settings: Mapping[str, Any]
) -> EnvFactory:
    backend = settings.get("env_backend", "auto")
    if backend == "gymnasium":
        return _interpreted_factory(task, env_id, "as asked")
    if backend not in ("auto", "numba"):
        raise FastRLError(
            f"env_backend {backend} cannot run {task.name}, which is a CompiledEnv: it runs on"
            " numba or gymnasium"
        )
    if (reason := _why_not_compiled(task, settings)) is None:
        return CompiledFactory(task, env_id)
    problem = f"{task.name} is not compiled, since {reason}"
    if backend == "numba":
        raise FastRLError(f"env_backend is numba, but {problem}")
    fall_back(problem, "the much slower interpreted version", strict=settings.get("strict", False))
    return _interpreted_factory(task, env_id, reason)
