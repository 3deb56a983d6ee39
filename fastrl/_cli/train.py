"""`fastrl train`: builds a new or resumed agent, and trains it into a run folder."""

from contextlib import closing
from pathlib import Path
from typing import Any

from fastrl._cli.env_modules import import_eval_env
from fastrl._cli.given_modules import allow_given_modules
from fastrl._cli.load_agent import recorded_env, recorded_wrappers
from fastrl._cli.resume import Resumption
from fastrl._cli.train_flags import BUDGET, GivenSettings
from fastrl._config.presets import NO_PRESET
from fastrl._config.registry import parse_for, transferable_settings
from fastrl._config.run import RunSettings, TaskSettings
from fastrl._distributed.base import Communicator
from fastrl._distributed.world import world
from fastrl._envs.registry import resolve
from fastrl._training.agent import Agent
from fastrl._training.agents import AGENTS
from fastrl._training.checkpoint.init_from import record_to_start_from
from fastrl._training.checkpoint.load import (
    portable_settings,
    reading,
    recorded_settings,
    without_module,
)
from fastrl._training.preset_choice import choose_preset
from fastrl._training.runs.run_dir import find_checkpoint
from fastrl._training.runs.train import run_settings, run_training
from fastrl._utils.errors import FastRLError, log


def train(given: GivenSettings, comm: Communicator) -> None:
    agent, run, origin = agent_for_run(given, comm)
    with closing(agent):
        run_training(agent, run, [], f", {origin}", given.task.get("workers"))


def agent_for_run(given: GivenSettings, comm: Communicator) -> tuple[Agent, RunSettings, str]:
    """Returns the agent, the run's settings, and a phrase that says where the agent starts from.

    Under MPI, rank 0 reads every file, so the ranks need no shared filesystem.
    """
    run = run_settings(given.run, comm)
    task = {name: value for name, value in given.task.items() if name != "workers"}
    given = given._replace(task=task)
    import_eval_env(run, given)
    allow_given_modules(given)
    if run.resume is not None:
        agent, origin = _resumed_agent(Path(run.resume).expanduser(), given, comm)
    elif run.init_from is not None:
        agent, origin = _new_agent_from_checkpoint(Path(run.init_from), given, comm)
    else:
        agent, origin = _new_agent(given.task, given.agent)
    return agent, run, origin


def _new_agent(
    task: dict[str, Any], settings: dict[str, Any], source: Path | None = None
) -> tuple[Agent, str]:
    """Returns the agent, and a phrase for the run's first line that says where it starts from."""
    algo = task.get("algo", TaskSettings.algo)
    env_id = resolve(task["env"], settings)
    choice = choose_preset(algo, env_id, parse_for(algo, settings), world().size)
    if not any(settings.get(name) for name in BUDGET):
        settings = {**settings, "total_timesteps": choice.preset.timesteps}
    # The opening lines say what the preset filled in, so the agent need not warn of that.
    agent = AGENTS[algo](env_id, **{"preset": True, **settings})
    if source is not None:
        origin = f"starting from {source}"
    elif choice.preset is NO_PRESET:
        origin = "starting from default settings"
    else:
        origin = f"starting from its {'GPU preset' if choice.is_for_gpu else 'preset'}"
    if changes := choice.filled_in(algo, settings):
        origin += f"\nthe preset filled in {changes}; --no-preset gives the defaults instead"
    return agent, origin


def _new_agent_from_checkpoint(
    source: Path, given: GivenSettings, comm: Communicator
) -> tuple[Agent, str]:
    """A new agent with a checkpoint's settings, overridden by `given`, but without its weights."""
    file = comm.from_root(lambda: find_checkpoint(source))
    record = comm.from_root(
        lambda: record_to_start_from(
            file, given.task.get("env"), given.agent, given.run.get("vec_normalize")
        )
    )
    with reading(file):
        if record["own_modules"]:
            raise FastRLError("it has modules of your own, so continue training it from Python")
        algo, stored_env = record["algo"], record["env"]
        stored = recorded_settings(record)
    if "env_wrapper" not in given.agent:
        stored["env_wrapper"] = recorded_wrappers(source, stored.get("env_wrapper", ()), comm)
    env = given.task.get("env") or recorded_env(source, stored_env, comm)
    env = resolve(env, portable_settings(stored) | given.agent)
    is_same_env = without_module(env) == without_module(stored_env)
    inherited = portable_settings(stored, None if is_same_env else env)
    inherited = transferable_settings(given.task.get("algo", algo), algo, inherited)
    if any(name in given.agent for name in BUDGET):
        inherited |= dict.fromkeys(BUDGET)
    return _new_agent({"algo": algo, **given.task, "env": env}, inherited | given.agent, source)


def _resumed_agent(run: Path, given: GivenSettings, comm: Communicator) -> tuple[Agent, str]:
    """Returns the run's agent, and a phrase for the first line that says where it resumes."""
    resumption = Resumption(run, given, comm)
    if resumption.point is None:
        log.warning("%s ended before its first checkpoint, so it starts again", run)
        return _new_agent(*resumption.task_and_settings())
    agent = resumption.load_agent()
    return agent, f"resuming at {agent.num_timesteps:,}"
