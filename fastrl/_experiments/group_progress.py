"""What a group's workers tell the process that leads them, and the one display that it makes."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from fastrl._config.schedules import Budget
from fastrl._distributed.base import Communicator
from fastrl._experiments.group_dir import Outcome
from fastrl._training.runs.progress import Display
from fastrl._utils.errors import counted, log


class Plan(NamedTuple):
    """How one rank trains its members. A worker finds this out by making one of them."""

    algo: str
    env: str
    budget: Budget
    origin: str
    """Where the members start from, such as their preset."""
    lines: list[str]
    """A member's opening lines."""
    workers: int
    threads: int
    device: str | None
    """The device that every member must take, if its own choice might be another."""
    gpu_index: int | None
    """The GPU that `cuda` stands for, if the ranks on one machine share out its GPUs."""
    batch: int
    """How many members share a GPU's launches."""

    @property
    def label(self) -> str:
        return f"{self.algo}_{self.env}"


class Progress(NamedTuple):
    """How far a member has got, and how many of its timesteps this process has collected."""

    done: int
    new_timesteps: int
    episode_return: float | None


News = tuple[int | None, Progress | Outcome | str]
"""A seed and what has happened to it. A text is a warning, which may be of no single seed."""


class GroupProgress:
    def __init__(
        self, display: Display, seeds: Sequence[int], finished: Mapping[int, Outcome]
    ) -> None:
        self._display, self.seeds, self.outcomes = display, seeds, dict(finished)
        self._running: dict[int, Progress] = {}
        self._ended_timesteps = 0
        self._said: set[str] = set()

    def open(self, plans: Sequence[Plan], group: Path, comm: Communicator) -> None:
        plan, say = plans[0], self._display.say
        origin = f"resuming with {len(self.outcomes):,} finished" if self.outcomes else plan.origin
        seeds = counted(len(self.seeds), "seed")
        say(f"{plan.algo} on {plan.env} with {seeds}, each for {plan.budget}, {origin}")
        workers = counted(sum(each.workers for each in plans), "worker")
        if comm.size > 1:
            workers += f" on {comm.describe()}"
        say(workers + (", whose runs share the GPU's launches" if plan.batch > 1 else ""))
        for line in (*plan.lines, f"group folder: {group}"):
            say(line)

    @contextmanager
    def shown(self, plan: Plan) -> Iterator[Callable[[list[News]], None]]:
        """Yields a function that takes the latest news. The bar is that of all members together."""
        (unit, goal), started = plan.budget.shown, time.perf_counter()
        shown = goal * len(self.outcomes)
        with self._display.progress(unit, shown, goal * len(self.seeds)) as bar:

            def show(news: list[News]) -> None:
                nonlocal shown
                for entry in news:
                    self.take(*entry)
                running = self._running.values()
                done = goal * len(self.outcomes) + sum(min(each.done, goal) for each in running)
                if done == shown:
                    return
                shown = done
                timesteps = self._ended_timesteps + sum(each.new_timesteps for each in running)
                report = {
                    unit: done,
                    "episode_return": _mean_return(self.outcomes or self._running),
                    "steps_per_second": timesteps / (time.perf_counter() - started),
                }
                bar(report)

            yield show

    def take(self, seed: int | None, what: Progress | Outcome | str) -> None:
        if isinstance(what, str):
            if what not in self._said:  # The members mostly give the same warnings.
                log.warning("%s", what if seed is None else f"seed {seed}: {what}")
            self._said.add(what)
            return
        assert seed is not None
        if isinstance(what, Progress):
            self._running[seed] = what
            return
        self.outcomes[seed] = what
        if seed in self._running:
            self._ended_timesteps += self._running.pop(seed).new_timesteps
        if what.error is not None:
            # A traceback that has been shown once is left out.
            error = what.error.partition("\n")[0] if what.error in self._said else what.error
            log.warning("seed %d failed: %s", seed, error)
            self._said.add(what.error)
        else:
            shown = "-" if what.episode_return is None else f"{what.episode_return:.4g}"
            count = f"{len(self.outcomes):,} of {len(self.seeds):,}"
            self._display.say(f"seed {seed}: return {shown} ({count})")

    def conclude(self, summary: Mapping[str, Any]) -> None:
        runs = counted(sum(not outcome.error for outcome in self.outcomes.values()), "run")
        self._display.say(f"trained {runs} in {summary['wall_seconds']:.1f} s")
        if summary["ci95"] is not None:
            low, high = summary["ci95"]
            self._display.say(
                f"mean return {summary['mean']:.4g} (95% interval {low:.4g} to {high:.4g}),"
                f" interquartile mean {summary['iqm']:.4g}"
            )


def _mean_return(members: Mapping[int, Progress] | Mapping[int, Outcome]) -> float | None:
    returns = [m.episode_return for m in members.values() if m.episode_return is not None]
    return fmean(returns) if returns else None
