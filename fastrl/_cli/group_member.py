"""What a worker of `fastrl train --seeds` does. Each member is made as `--seed N` makes its run."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import torch

from fastrl._cli.train import agent_for_run
from fastrl._cli.train_flags import GivenSettings
from fastrl._config.run import RunSettings
from fastrl._distributed.base import SINGLE_PROCESS
from fastrl._experiments import worker
from fastrl._experiments.group_dir import Outcome, finished_outcome, member_path
from fastrl._experiments.group_progress import Plan, Progress
from fastrl._experiments.sharing import workers_and_threads
from fastrl._training.agent import Agent, internals_of
from fastrl._training.callbacks import Callback, Report, Run
from fastrl._training.runs.run_dir import CONFIG, METRICS
from fastrl._training.runs.summary import opening_lines
from fastrl._training.runs.train import _prepare as prepare_run
from fastrl._training.runs.train import run_training

_SECONDS_BETWEEN_NEWS = 0.5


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


def plan(given: GivenSettings, seed: int, cores: int, most_workers: int, local_rank: int) -> Plan:
    public_agent, run, origin = _member(given, seed, None)
    with closing(public_agent):
        agent = internals_of(public_agent)
        prepare_run(agent, run)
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
        if workers < most_workers and threads > 1 and agent.settings.threads is None:
            lines.append("the runs take turns with all threads: --threads 1 runs them side by side")
        env, budget = agent.require_env_factory().name, agent.settings.budget
        return Plan(agent.algo, env, budget, origin, lines, workers, threads, device, gpu_index, 1)


def train(given: GivenSettings, group: Path, seeds: Sequence[int], plan: Plan) -> None:
    """Sends the parent each seed's progress, and then its outcome."""
    # This sets the default, so a member that is resumed alone can take a whole machine again.
    torch.set_num_threads(plan.threads)
    if plan.device is not None:
        given = given._replace(agent=given.agent | {"device": plan.device})
    if plan.gpu_index is not None:
        torch.cuda.set_device(plan.gpu_index)
    (seed,) = seeds
    agent, run, _ = _member(given, seed, member_path(group, seed))
    with closing(agent):
        run_training(agent, run, [_SendProgress(seed, agent)])
    worker.send((seed, finished_outcome(member_path(group, seed), {}) or Outcome()))
