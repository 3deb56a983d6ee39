"""`fastrl train --seeds`: shares a group's runs among worker processes, and among any MPI ranks.

This process loads no torch. It only hands out seeds, shows the progress and writes the summary.
`group_member.py` has what the workers do.
"""

import math
import operator
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path
from typing import Any

from fastrl._cli.group_flags import group_settings, resumed_folder, stored_values
from fastrl._cli.train_flags import GivenSettings
from fastrl._config.group import format_seeds
from fastrl._distributed.base import Communicator
from fastrl._experiments.group_dir import GroupFolder, Outcome, finished_outcomes
from fastrl._experiments.group_progress import GroupProgress, News, Plan
from fastrl._experiments.pool import Done, Failed, Sent, WorkerPool, most_workers
from fastrl._training.runs.progress import Display
from fastrl._training.runs.run_dir import resume_command
from fastrl._utils.errors import RunError, counted, log
from fastrl._utils.resources import usable_cpus

_MEMBER_MODULE = "fastrl._cli.group_member"
_SECONDS_BETWEEN_EXCHANGES = 0.25
_SEEDS_TO_TRY = 3


def _call_in_worker(function: str, *arguments: Any) -> Any:
    """Only a worker imports that module, since it loads torch."""
    return getattr(import_module(_MEMBER_MODULE), function)(*arguments)


class _Rank:
    """This process's share of the group: its cores, its workers, and the `seeds` left to train."""

    def __init__(self, given: GivenSettings, seeds: list[int], comm: Communicator) -> None:
        self._given, self._seeds, self._comm = given, seeds, comm
        self._news: list[News] = []
        self._ended: set[int] = set()
        self._plan: Plan | None = None
        self._cores = usable_cpus()
        if comm.size > 1:  # The ranks on this machine divide the launcher's processors.
            self._cores = max(1, min(self._cores, usable_cpus(os.getppid()) // comm.local_size))
        size = most_workers(self._cores)
        if asked := given.task.get("workers"):
            size = math.ceil(asked / comm.size)
        self._pool = WorkerPool(min(size, len(seeds)), [_MEMBER_MODULE], self._on_warning)

    def _on_warning(self, seeds: Sequence[int], text: str) -> None:
        self._news.append((seeds[0] if len(seeds) == 1 else None, text))

    def make_plan(self) -> Plan | None:
        """Has a worker make one agent, so that bad input is one error and nothing is written.

        It takes the last seed, which in a resumed group is the least likely to have begun.
        """
        errors = []
        for seed in reversed(self._seeds[-_SEEDS_TO_TRY:]):
            arguments = (self._given, seed, self._cores, self._pool.size, self._comm.local_rank)
            self._pool.submit((), _call_in_worker, "plan", *arguments, worker=0)
            (event,) = self._pool.events()
            if isinstance(event, Done):
                plan: Plan = event.value
                self._plan = plan
                self._pool.shrink(plan.workers)
                return plan
            assert isinstance(event, Failed)
            errors.append(event.error)
            if not isinstance(event.error, RunError):  # Another seed cannot mend bad input.
                break
        if errors:
            raise errors[0]
        return None

    def start(self, group: Path) -> None:
        if (plan := self._plan) is None:
            return
        for first in range(0, len(self._seeds), plan.batch):
            seeds = tuple(self._seeds[first : first + plan.batch])
            self._pool.submit(seeds, _call_in_worker, "train", self._given, group, seeds, plan)

    def poll(self) -> tuple[list[News], bool]:
        """Runs the workers for a moment. Returns the news, and whether any work is left."""
        # All ranks return at about the same time, so that none spins while it waits for another.
        deadline = time.monotonic() + _SECONDS_BETWEEN_EXCHANGES
        while (left := deadline - time.monotonic()) > 0:
            for event in self._pool.poll(left):
                if isinstance(event, Sent):
                    self._note(*event.value)
                elif isinstance(event, Failed):
                    for seed in set(event.key) - self._ended:
                        self._note(seed, Outcome(error=str(event.error)))
            if self._comm.size == 1 and not self._pool.has_tasks:
                break
        news, self._news = self._news, []
        return news, self._pool.has_tasks

    def _note(self, seed: int, what: Any) -> None:
        self._news.append((seed, what))
        if isinstance(what, Outcome):
            self._ended.add(seed)

    def close(self) -> list[News]:
        """Stops the members, which save, and returns the last news.

        That leaves out each member's advice on how to resume it alone.
        """
        self._pool.close()
        news, self._news = self._news, []
        return [(s, what) for s, what in news if "fastrl train --resume" not in str(what)]


def train_group(flags: GivenSettings, comm: Communicator) -> None:
    """Every rank calls this. Only rank 0 has the `folder`, and writes the group's own files."""
    started, given = time.perf_counter(), group_settings(flags, comm)
    assert given.seeds is not None
    seeds, resumed = given.seeds, resumed_folder(given)
    if resumed is None and len(seeds) == 1 and seeds[0] > 1:
        log.warning(f"the only seed is {seeds[0]}: for that many, pass --seeds 0-{seeds[0] - 1}")
    with comm.together(), ExitStack() as stack:
        folder = None
        if resumed is not None and comm.rank == 0:
            folder = stack.enter_context(closing(GroupFolder(resumed, started)))
        own = seeds[comm.rank :: comm.size]
        finished = finished_outcomes(resumed, own, given.run | given.agent) if resumed else {}
        rank = _Rank(given, [seed for seed in own if seed not in finished], comm)
        stack.callback(rank.close)
        plans = [plan for plan in comm.gather(rank.make_plan()) if plan is not None]

        if resumed is None and comm.rank == 0:
            run_dir = given.run.get("run_dir")
            path = None if run_dir is None else Path(run_dir).expanduser()
            folder = GroupFolder.create(path, plans[0].label, started)
            stack.callback(folder.close)
        if folder is not None:
            folder.write_config(stored_values(given))
        group = comm.broadcast(folder.path if folder else Path())
        display = Display(comm, quiet=given.run.get("quiet", False))
        progress = GroupProgress(display, seeds, comm.reduce(finished, operator.or_))
        try:
            if plans:
                progress.open(plans, group, comm)
                _train(rank, group, progress, plans[0], folder, comm)
            else:
                display.say(f"every run of {group} has finished: raise total_timesteps to train on")
        finally:
            if folder is not None:
                summary = folder.write_final_summary(seeds, progress.outcomes, has_run=bool(plans))
        if folder is not None:
            progress.conclude(summary)
        comm.vote(True)  # The other ranks must not fail before rank 0 has written the summary.
    if failed := [seed for seed, outcome in sorted(progress.outcomes.items()) if outcome.error]:
        raise RunError(
            f"{len(failed):,} of {counted(len(seeds), 'run')} failed, with the seeds"
            f" {format_seeds(failed)}. To try those again: {resume_command(group)}"
        )


def _train(
    rank: _Rank,
    group: Path,
    progress: GroupProgress,
    plan: Plan,
    folder: GroupFolder | None,
    comm: Communicator,
) -> None:
    """Returns when every rank's members have ended."""
    try:
        rank.start(group)
        with progress.shown(plan) as show:
            is_busy = True
            while is_busy:
                of_ranks = comm.gather(rank.poll())
                is_busy = any(has_work for _, has_work in of_ranks)
                show([entry for news, _ in of_ranks for entry in news])
                if folder is not None:
                    folder.keep_summary_fresh(progress.seeds, progress.outcomes)
    except KeyboardInterrupt:
        for entry in rank.close():
            progress.take(*entry)
        log.warning("the group is saved: %s", resume_command(group))
        raise
    rank.close()  # The summary's bootstrap can use the workers' memory.
