"""`fastrl train --resume`: combines a run's checkpoint, its `config.toml` and the flags."""

import shlex
from pathlib import Path
from typing import Any

from fastrl._cli.env_modules import allow_stored_module, import_stored_wrappers
from fastrl._cli.train_flags import BUDGET, CHANGEABLE_BY_FLAGS, GivenSettings, split_settings
from fastrl._config.registry import ALGORITHM_SETTINGS, parse_for
from fastrl._config.run import TaskSettings
from fastrl._distributed.base import Communicator
from fastrl._envs.registry import resolve
from fastrl._models.device_choice import asks_for_usable_gpu
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._training.agent import Agent, internals_of
from fastrl._training.checkpoint.format import Snapshot
from fastrl._training.checkpoint.load import from_snapshot, without_module
from fastrl._training.checkpoint.replay import REPLAY_PREFIX
from fastrl._training.runs.config_edits import (
    Edit,
    cannot_apply,
    describe_edits,
    find_edits,
    require_applicable,
)
from fastrl._training.runs.resume import ResumePoint, find_resume_point
from fastrl._training.runs.run_dir import CONFIG, read_run_config
from fastrl._utils.errors import FastRLError, log


def _shared_resume_point(run: Path, comm: Communicator) -> ResumePoint | None:
    """Only rank 0 gets the replay buffers here. It hands them out when training begins."""
    point = shared = find_resume_point(run) if comm.rank == 0 else None
    if point is not None:
        record, tensors = point.snapshot
        others = {name: t for name, t in tensors.items() if not name.startswith(REPLAY_PREFIX)}
        shared = point._replace(snapshot=Snapshot(record, others))
    shared = comm.broadcast(shared)
    return point if comm.rank == 0 else shared


class Resumption:
    """Making one checks that the run can go on as asked. Every rank must do so."""

    def __init__(self, run: Path, given: GivenSettings, comm: Communicator) -> None:
        config = comm.from_root(lambda: read_run_config(run))
        self._run, self._given, self._stored = run, given, split_settings(config)
        self.point = point = _shared_resume_point(run, comm)
        if "env" not in config or (point and point.snapshot.record.get("env") is None):
            raise FastRLError(
                f"{run} has an environment with no id, or with env_kwargs that no file can hold, so"
                " resume it with fastrl.train"
            )
        wrappers = self._stored.agent.get("env_wrapper", ())
        if any(spec.name is None for spec in wrappers):
            raise FastRLError(
                f"{run} has a Python function or objects in env_wrapper, which no file can hold,"
                " so resume it with fastrl.train"
            )
        self._edits: dict[str, Edit] = comm.from_root(
            lambda: find_edits(run, config, point) if point else {}
        )
        require_applicable(run, self._edits)
        self._check_flags()
        if "env_wrapper" not in given.agent:  # Otherwise they are the same, and imported already.
            import_stored_wrappers(wrappers, run / CONFIG, run)
        stored_env = self._stored.task["env"]
        self._env = given.task.get("env") or allow_stored_module(stored_env, run / CONFIG, run)

    def _check_flags(self) -> None:
        given, stored = self._given, self._stored
        algo = stored.task.get("algo", TaskSettings.algo)
        requested = given.task | parse_for(given.task.get("algo", algo), given.agent)
        # A run from an earlier release lacks the newer settings.
        run_values = vars(ALGORITHM_SETTINGS[algo]()) | stored.task | stored.agent
        if "env" in requested:
            requested["env"] = without_module(resolve(requested["env"], stored.agent))
            run_values["env"] = without_module(run_values["env"])
        for name, value in requested.items():
            if name not in CHANGEABLE_BY_FLAGS and value != run_values.get(name, value):
                raise FastRLError(
                    f"the run's {name} is {run_values[name]}, and no flag can change it on"
                    " resuming: start a new run from its weights with --init-from"
                    f" {shlex.quote(str(self._run))}"
                )

    def _changeable_settings(self) -> dict[str, Any]:
        """The budget, the machine's settings and the backends to go on with."""
        stored, edits = self._stored.agent, self._edits
        flags = {n: value for n, value in self._given.agent.items() if n in CHANGEABLE_BY_FLAGS}
        kept = {name: stored[name] for name in CHANGEABLE_BY_FLAGS if name in stored}
        # Unless the user chose `threads`, it is the old machine's default.
        was_chosen = self.point and self.point.snapshot.record["settings"].get("threads")
        if not (was_chosen or "threads" in edits):
            kept["threads"] = None
        # The stored backends may not work with another device or with subprocesses.
        if any(name in flags or name in edits for name in ("device", "env_workers")):
            kept = {n: v for n, v in kept.items() if n in edits or not n.endswith("_backend")}
        if kept.get("device", "").startswith("cuda"):
            # The run's GPU may have decided `net_backend`, and only `torch` is sure to work on
            # another GPU.
            is_wanted = kept.get("net_backend") == "torch" or "net_backend" in edits
            if not (is_wanted and asks_for_usable_gpu(kept)):
                kept.pop("net_backend", None)
        return kept | flags

    def task_and_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What a run with no checkpoint starts again with."""
        task = self._stored.task | {"env": self._env}
        return task, self._stored.agent | self._changeable_settings()

    def load_agent(self) -> Agent:
        assert self.point is not None
        run, point, stored = self._run, self.point, self._stored.agent
        edits = {n: edit for n, edit in self._edits.items() if n not in CHANGEABLE_BY_FLAGS}
        changes = self._changeable_settings() | {name: edit.new for name, edit in edits.items()}
        if "n_envs" in edits and "n_steps" in stored:  # Its default would follow `n_envs`.
            changes["n_steps"] = stored["n_steps"]
        try:
            agent = from_snapshot(point.file, point.snapshot, self._env, CustomModules(), changes)
        except FastRLError as error:
            if edits:
                raise cannot_apply(run, edits, error) from None
            raise
        point.warn_if_not_last()
        if edits:
            log.warning("from here on, %s changes %s", run / CONFIG, describe_edits(edits))
        internals, earlier = internals_of(agent), point.snapshot.record["settings"]
        scheduled = internals.trainer.scheduled
        if scheduled and any(getattr(internals.settings, n) != earlier.get(n) for n in BUDGET):
            log.warning("schedules now span the new total: %s", ", ".join(scheduled))
        return agent
