"""What a worker of `fastrl train --seeds` does. Each member is made as `--seed N` makes its run."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import torch

from fastrl._cli.group_flags import resumed_folder
from fastrl._cli.train import agent_for_run
from fastrl._cli.train_flags import CHANGEABLE_BY_FLAGS, GivenSettings, split_settings
from fastrl._config.fields import plain_settings, plain_value
from fastrl._config.run import RunSettings
from fastrl._distributed.base import SINGLE_PROCESS
from fastrl._experiments import worker
from fastrl._experiments.group_dir import Outcome, finished_outcome, member_path
from fastrl._experiments.group_progress import Plan, Progress
from fastrl._experiments.lockstep.coefficients import lockstep_obstacle
from fastrl._experiments.lockstep.ppo import most_members
from fastrl._experiments.lockstep.runs import RunInLockstep, train_in_lockstep
from fastrl._experiments.sharing import workers_and_threads
from fastrl._training.agent import Agent, internals_of
from fastrl._training.callbacks import Callback, Report, Run
from fastrl._training.internals import AgentInternals
from fastrl._training.runs.config_edits import is_same
from fastrl._training.runs.run_dir import CONFIG, METRICS, read_run_config
from fastrl._training.runs.summary import opening_lines
from fastrl._training.runs.train import prepare_run, run_training
from fastrl._utils.errors import FastRLError, log

_SECONDS_BETWEEN_NEWS = 0.5
# Each run keeps files open, and many systems allow a process only 1,024.
_MOST_IN_LOCKSTEP = 256


class _SendProgress(Callback):
    def __init__(self, seed: int, agent: Agent) -> None:
        self._seed, self._start = seed, agent.num_timesteps
        self._unit = internals_of(agent).settings.budget.shown[0]
        self._due, self._latest = 0.0, Progress(0, 0, None)

    def on_update_end(self, run: Run, report: Report) -> None:
        new_timesteps = report["timesteps"] - self._start
        self._latest = Progress(report[self._unit], new_timesteps, report["episode_return"])
        if time.monotonic() > self._due:
            self._due = time.monotonic() + _SECONDS_BETWEEN_NEWS
            worker.send((self._seed, self._latest))

    def on_run_end(self, run: Run) -> None:
        worker.send((self._seed, self._latest))


def _member(given: GivenSettings, seed: int, folder: Path | None) -> tuple[Agent, RunSettings, str]:
    """Makes a member, or loads it if its folder holds a run."""
    resume = str(folder) if folder is not None and (folder / CONFIG).exists() else None
    if folder is not None and resume is None:
        with suppress(OSError):  # A member that was killed at its very start leaves this behind.
            if not (folder / METRICS).stat().st_size:
                (folder / METRICS).unlink()
    run = given.run | {"run_dir": folder and str(folder), "resume": resume, "quiet": True}
    return agent_for_run(
        given._replace(run=run, agent=given.agent | {"seed": seed}), SINGLE_PROCESS
    )


def _warn_if_unlike_the_others(agent: AgentInternals, group: Path) -> None:
    """For a new member of a resumed group. Another device may bring another preset, for one."""
    with suppress(FastRLError, StopIteration):  # Resuming a damaged run says what is wrong with it.
        other = next(group.glob(f"seed_*/{CONFIG}")).parent
        theirs = split_settings(read_run_config(other)).agent
        ours = plain_settings(agent.settings) | agent.settings.resolved()
        names = [name for name in theirs if name not in ("seed", *CHANGEABLE_BY_FLAGS)]
        if unlike := [n for n in names if not is_same(plain_value(theirs[n]), ours.get(n))]:
            log.warning(f"the runs that begin now differ from {other} in {', '.join(unlike)}")


def _lockstep_size(agent: AgentInternals) -> int:
    """How many runs like this one can share a GPU's launches."""
    gpu = agent.backend.gpu
    if gpu is None or lockstep_obstacle(agent, gpu):
        return 1
    return min(most_members(agent, gpu), _MOST_IN_LOCKSTEP)


def plan(given: GivenSettings, seed: int, cores: int, most_workers: int, local_rank: int) -> Plan:
    public_agent, run, origin = _member(given, seed, None)
    with closing(public_agent):
        agent = internals_of(public_agent)
        prepare_run(agent, run)
        if (group := resumed_folder(given)) and not (member_path(group, seed) / CONFIG).exists():
            _warn_if_unlike_the_others(agent, group)
        backend, device, gpu_index = agent.backend, None, None
        workers, threads = workers_and_threads(agent, cores, most_workers)
        if given.task.get("workers"):
            workers = most_workers
        if backend.gpu is None and backend.device_reason:
            device = "cpu"  # With fewer threads, `auto` might prefer the GPU.
        elif local_rank and str(backend.device) == "cuda":
            gpu_index = local_rank % torch.cuda.device_count()
        lines = [
            line.replace(f"threads {backend.threads}", f"threads {threads} for each run")
            for line in opening_lines(agent)
        ]
        if (batch := _lockstep_size(agent)) > 1:
            workers = 1
        elif backend.gpu is not None and (obstacle := lockstep_obstacle(agent, backend.gpu)):
            lines.append(obstacle.sentence("sharing the GPU's launches among the runs"))
        is_default = batch == 1 and agent.settings.threads is None
        if is_default and workers < most_workers and threads > 1:
            lines.append("the runs take turns with all threads: --threads 1 runs them side by side")
        env, budget = agent.require_env_factory().name, agent.settings.budget
        return Plan(
            agent.algo, env, budget, origin, lines, workers, threads, device, gpu_index, batch
        )


def train(given: GivenSettings, group: Path, seeds: Sequence[int], plan: Plan) -> None:
    """Sends the parent each seed's progress, and then its outcome."""
    # This sets the default, so a member that is resumed alone can take a whole machine again.
    torch.set_num_threads(plan.threads)
    if plan.device is not None:
        given = given._replace(agent=given.agent | {"device": plan.device})
    if plan.gpu_index is not None:
        torch.cuda.set_device(plan.gpu_index)

    def end(seed: int, error: Exception | None) -> None:
        if error is None:
            worker.send((seed, finished_outcome(member_path(group, seed), {}) or Outcome()))
        else:
            worker.send((seed, Outcome(error=str(worker.as_fastrl_error(error)))))

    together = []
    for seed in seeds:
        try:
            agent, run, _ = _member(given, seed, member_path(group, seed))
            with closing(agent):
                callbacks: list[Callback] = [_SendProgress(seed, agent)]
                if len(seeds) > 1 and _lockstep_size(internals_of(agent)) > 1:
                    together.append(RunInLockstep(agent, run, callbacks, partial(end, seed)))
                else:
                    run_training(agent, run, callbacks)
                    end(seed, None)
        except Exception as error:
            end(seed, error)
    train_in_lockstep(together)
