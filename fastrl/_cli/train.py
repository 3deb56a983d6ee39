"""`fastrl train`: makes the agent, afresh or from a run, and trains it into a run folder."""

from contextlib import closing
from pathlib import Path
from typing import Any

from fastrl._cli.load_agent import allow_local_modules, recorded_env
from fastrl._cli.train_flags import Request, split_settings
from fastrl._config.base import MACHINE_SETTINGS
from fastrl._config.presets import NO_PRESET
from fastrl._config.registry import ALGORITHM_SETTINGS, parse_for, shared_by
from fastrl._config.run import TaskSettings
from fastrl._distributed.base import Communicator
from fastrl._distributed.world import world
from fastrl._envs.registry import resolve
from fastrl._models.device_choice import asks_for_usable_gpu
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._training.agent import Agent, internals_of
from fastrl._training.agents import AGENTS
from fastrl._training.checkpoint.format import read_checkpoint
from fastrl._training.checkpoint.load import (
    from_snapshot,
    portable_settings,
    reading,
    recorded_settings,
)
from fastrl._training.preset_choice import choose_preset
from fastrl._training.runs.run_dir import checkpoint_path, find_checkpoint, read_run_config
from fastrl._training.runs.train import run_settings, run_training
from fastrl._utils.errors import FastRLError, log

# Any other change would make the run's config a lie about its earlier part.
_BUDGET = ("total_timesteps", "total_episodes")
_FREE_ON_RESUME = (*_BUDGET, *MACHINE_SETTINGS, "env_backend", "net_backend", "save_replay")


def train(request: Request, comm: Communicator) -> None:
    """Rank 0 reads every file, so the others need no filesystem in common with it."""
    run = run_settings(request.run, comm)
    task = {name: value for name, value in request.task.items() if name != "workers"}
    workers, request = request.task.get("workers"), request._replace(task=task)
    if run.resume is not None:
        agent, origin = _resumed(Path(run.resume).expanduser(), request, comm)
    elif run.init_from is not None:
        agent, origin = _like(Path(run.init_from), request, comm), f"starting from {run.init_from}"
    else:
        agent, origin = _new(request.task, request.agent)
    with closing(agent):
        run_training(agent, run, [], f", {origin}", workers)


def _new(task: dict[str, Any], settings: dict[str, Any]) -> tuple[Agent, str]:
    algo = task.get("algo", TaskSettings.algo)
    env_id = resolve(allow_local_modules(task["env"]), settings)
    preset, is_for_gpu = choose_preset(algo, env_id, parse_for(algo, settings), world().size)
    if not any(settings.get(name) for name in _BUDGET):
        settings = {**settings, "total_timesteps": preset.timesteps}
    agent = AGENTS[algo](env_id, **settings)
    if preset is NO_PRESET:
        return agent, "starting from default settings"
    return agent, f"starting from its {'GPU preset' if is_for_gpu else 'preset'}"


def _like(source: Path, request: Request, comm: Communicator) -> Agent:
    """A new agent with a checkpoint's settings, where the request has none."""
    file = comm.from_root(lambda: find_checkpoint(source))
    record = comm.from_root(lambda: read_checkpoint(file).record)
    with reading(file):
        if record["own_modules"]:
            raise FastRLError("it has modules of your own, so go on with it from Python")
        algo, stored_env = record["algo"], record["env"]
        stored = recorded_settings(record)
    env = request.task.get("env") or comm.from_root(lambda: recorded_env(source, stored_env))
    env = resolve(allow_local_modules(env), portable_settings(stored) | request.agent)
    inherited = portable_settings(stored, None if env == stored_env else env)
    inherited = shared_by(request.task.get("algo", algo), algo, inherited)
    if any(name in request.agent for name in _BUDGET):
        inherited |= dict.fromkeys(_BUDGET)
    return _new({"algo": algo, **request.task, "env": env}, inherited | request.agent)[0]


def _resumed(run: Path, request: Request, comm: Communicator) -> tuple[Agent, str]:
    stored = split_settings(comm.from_root(lambda: read_run_config(run)))
    if "env" not in stored.task:
        raise FastRLError(f"{run} has an environment with no id, so resume it with fastrl.train")
    algo = stored.task.get("algo", TaskSettings.algo)
    asked = request.task | parse_for(request.task.get("algo", algo), request.agent)
    # A run from an earlier release lacks the newer settings.
    had = vars(ALGORITHM_SETTINGS[algo]()) | stored.task | stored.agent
    if "env" in asked:
        asked["env"] = resolve(allow_local_modules(asked["env"]), stored.agent)
    for name, value in asked.items():
        if name not in _FREE_ON_RESUME and value != had.get(name, value):
            raise FastRLError(
                f"the run's {name} is {had[name]}, and resuming cannot change it: start a new run"
                f" from its weights with --init-from {run}"
            )
    # The count of threads was this run's by default, most likely, and changes no result.
    carried = {n: stored.agent[n] for n in _FREE_ON_RESUME if n in stored.agent and n != "threads"}
    if "device" in request.agent or "env_workers" in request.agent:
        carried = {n: v for n, v in carried.items() if not n.endswith("_backend")}
    # The run's GPU may have decided the network. Only torch's layers are sure to run on any other.
    stays_on_torch = carried.get("net_backend") == "torch" and asks_for_usable_gpu(carried)
    if carried.get("device", "").startswith("cuda") and not stays_on_torch:
        carried.pop("net_backend", None)
    changes = carried | {n: v for n, v in request.agent.items() if n in _FREE_ON_RESUME}
    last = checkpoint_path(run, "last")
    if (
        snapshot := comm.from_root(lambda: read_checkpoint(last) if last.exists() else None)
    ) is None:
        log.warning("%s ended before its first checkpoint, so it starts again", run)
        return _new(stored.task, {**stored.agent, "threads": None, **changes})
    agent = from_snapshot(
        last, snapshot, allow_local_modules(stored.task["env"]), CustomModules(), changes
    )
    if (
        any(changes.get(name) != had[name] for name in _BUDGET)
        and internals_of(agent).trainer.scheduled
    ):
        log.warning(
            "schedules now span the new total: %s", ", ".join(internals_of(agent).trainer.scheduled)
        )
    return agent, f"resuming at {agent.num_timesteps:,}"
