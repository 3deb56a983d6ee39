"""`fastrl train`: builds a new or resumed agent, and trains it into a run folder."""

from contextlib import closing
from pathlib import Path
from typing import Any

from fastrl._cli.load_agent import allow_local_modules, recorded_env
from fastrl._cli.train_flags import GivenSettings, split_settings
from fastrl._config.base import MACHINE_SETTINGS
from fastrl._config.presets import NO_PRESET
from fastrl._config.registry import ALGORITHM_SETTINGS, parse_for, transferable_settings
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

_BUDGET = ("total_timesteps", "total_episodes")
# A resumed run may change only these. After any other change, its `config.toml` would no longer
# describe the earlier part of the run.
_CHANGEABLE_ON_RESUME = (*_BUDGET, *MACHINE_SETTINGS, "env_backend", "net_backend", "save_replay")


def train(given: GivenSettings, comm: Communicator) -> None:
    """Under MPI, rank 0 reads every file, so the ranks need no shared filesystem."""
    run = run_settings(given.run, comm)
    task = {name: value for name, value in given.task.items() if name != "workers"}
    workers, given = given.task.get("workers"), given._replace(task=task)
    if run.resume is not None:
        agent, origin = _resumed_agent(Path(run.resume).expanduser(), given, comm)
    elif run.init_from is not None:
        agent = _new_agent_from_checkpoint(Path(run.init_from), given, comm)
        origin = f"starting from {run.init_from}"
    else:
        agent, origin = _new_agent(given.task, given.agent)
    with closing(agent):
        run_training(agent, run, [], f", {origin}", workers)


def _new_agent(task: dict[str, Any], settings: dict[str, Any]) -> tuple[Agent, str]:
    """Returns the agent, and a phrase for the run's first line that says where it starts from."""
    algo = task.get("algo", TaskSettings.algo)
    env_id = resolve(allow_local_modules(task["env"]), settings)
    preset, is_for_gpu = choose_preset(algo, env_id, parse_for(algo, settings), world().size)
    if not any(settings.get(name) for name in _BUDGET):
        settings = {**settings, "total_timesteps": preset.timesteps}
    agent = AGENTS[algo](env_id, **settings)
    if preset is NO_PRESET:
        return agent, "starting from default settings"
    return agent, f"starting from its {'GPU preset' if is_for_gpu else 'preset'}"


def _new_agent_from_checkpoint(source: Path, given: GivenSettings, comm: Communicator) -> Agent:
    """A new agent with a checkpoint's settings, overridden by `given`, but without its weights."""
    file = comm.from_root(lambda: find_checkpoint(source))
    record = comm.from_root(lambda: read_checkpoint(file).record)
    with reading(file):
        if record["own_modules"]:
            raise FastRLError("it has modules of your own, so continue training it from Python")
        algo, stored_env = record["algo"], record["env"]
        stored = recorded_settings(record)
    env = given.task.get("env") or comm.from_root(lambda: recorded_env(source, stored_env))
    env = resolve(allow_local_modules(env), portable_settings(stored) | given.agent)
    inherited = portable_settings(stored, None if env == stored_env else env)
    inherited = transferable_settings(given.task.get("algo", algo), algo, inherited)
    if any(name in given.agent for name in _BUDGET):
        inherited |= dict.fromkeys(_BUDGET)
    return _new_agent({"algo": algo, **given.task, "env": env}, inherited | given.agent)[0]


def _resumed_agent(run: Path, given: GivenSettings, comm: Communicator) -> tuple[Agent, str]:
    """Returns the run's agent, and a phrase for the first line that says where it resumes."""
    stored = split_settings(comm.from_root(lambda: read_run_config(run)))
    if "env" not in stored.task:
        raise FastRLError(f"{run} has an environment with no id, so resume it with fastrl.train")
    algo = stored.task.get("algo", TaskSettings.algo)
    requested = given.task | parse_for(given.task.get("algo", algo), given.agent)
    # A run from an earlier release lacks the newer settings.
    run_values = vars(ALGORITHM_SETTINGS[algo]()) | stored.task | stored.agent
    if "env" in requested:
        requested["env"] = resolve(allow_local_modules(requested["env"]), stored.agent)
    for name, value in requested.items():
        if name not in _CHANGEABLE_ON_RESUME and value != run_values.get(name, value):
            raise FastRLError(
                f"the run's {name} is {run_values[name]}, and resuming cannot change it: start a"
                f" new run from its weights with --init-from {run}"
            )
    # The stored `threads` was probably the old machine's default, and does not affect results.
    kept = {name: stored.agent[name] for name in _CHANGEABLE_ON_RESUME if name in stored.agent}
    kept.pop("threads", None)
    # The stored backends may not work with another device or with subprocesses.
    if "device" in given.agent or "env_workers" in given.agent:
        kept = {n: v for n, v in kept.items() if not n.endswith("_backend")}
    # The run's GPU may have decided `net_backend`, and only `torch` is sure to work on another GPU.
    stays_on_torch = kept.get("net_backend") == "torch" and asks_for_usable_gpu(kept)
    if kept.get("device", "").startswith("cuda") and not stays_on_torch:
        kept.pop("net_backend", None)
    changes = kept | {n: v for n, v in given.agent.items() if n in _CHANGEABLE_ON_RESUME}
    last = checkpoint_path(run, "last")
    snapshot = comm.from_root(lambda: read_checkpoint(last) if last.exists() else None)
    if snapshot is None:
        log.warning("%s ended before its first checkpoint, so it starts again", run)
        return _new_agent(stored.task, {**stored.agent, "threads": None, **changes})
    agent = from_snapshot(
        last, snapshot, allow_local_modules(stored.task["env"]), CustomModules(), changes
    )
    scheduled = internals_of(agent).trainer.scheduled
    if scheduled and any(changes.get(name) != run_values[name] for name in _BUDGET):
        log.warning("schedules now span the new total: %s", ", ".join(scheduled))
    return agent, f"resuming at {agent.num_timesteps:,}"
