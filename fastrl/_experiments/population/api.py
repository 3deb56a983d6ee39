"""`fastrl.Population`: many agents that differ in their seeds and settings, trained at once."""

import operator
import pickle
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, overload

from fastrl._config.fields import BOOLEAN, COUNT, optional
from fastrl._distributed.world import world
from fastrl._experiments.pool import most_workers
from fastrl._experiments.population.in_process import InProcess, can_share_launches
from fastrl._experiments.population.in_workers import InWorkers
from fastrl._experiments.population.members import Members, Results
from fastrl._experiments.population.recipe import Recipe
from fastrl._experiments.sharing import workers_and_threads
from fastrl._training.agent import Agent, internals_of
from fastrl._training.callbacks import Report
from fastrl._training.runs.progress import Display
from fastrl._utils.errors import log
from fastrl._utils.notebook import notebook_shell
from fastrl._utils.resources import usable_cpus


def _place_members(recipe: Recipe, results: Results) -> Members:
    """It makes one member, which shows bad input at once, and tells what the members need."""
    with results.warnings_of(None):
        first = recipe.make(0)
        first.close()
        agent, cores = internals_of(first), usable_cpus()
        shares_launches = can_share_launches(recipe, agent)
    workers, threads = workers_and_threads(agent, cores, min(len(recipe), most_workers(cores)))
    if workers > 1 and not shares_launches and agent.backend.comm.size == 1:
        if agent.backend.gpu is None and agent.backend.device_reason:
            recipe.settings["device"] = "cpu"  # With fewer threads, `auto` might prefer the GPU.
        try:
            return InWorkers(recipe, results, workers, threads)
        except pickle.PicklingError as error:
            log.warning(
                f"the members train one after another, since their environment or settings cannot"
                f" be sent to other processes: {error}"
            )
    return InProcess(recipe, results, shares_launches=shares_launches)


class Population:
    """Many agents that differ in their seeds and settings, and that train at the same time.

    `population[i]` is an ordinary agent, with the bits that it would have if it had trained alone.
    On a GPU, the members of PPO and A2C share the fused kernels' launches. Elsewhere they train
    side by side in worker processes.

    Args:
        algorithm: an agent's class, such as `fastrl.PPO`.
        env: as for that class. Each member gets its own copy of an environment instance.
        seeds: a seed for each member. A seed may be repeated. By default, all have the same seed.
        vary: for some settings, a list with a value for each member.
        settings: the other arguments of the class, which all members share. Each member gets its
            own copy of any modules.
    """

    def __init__(
        self,
        algorithm: type[Agent],
        env: Any,
        *,
        seeds: Iterable[int] | None = None,
        vary: Mapping[str, Iterable[Any]] | None = None,
        **settings: Any,
    ) -> None:
        recipe = Recipe(algorithm, env, seeds, vary, settings)
        self._results = Results(len(recipe))
        self._members = _place_members(recipe, self._results)

    def __len__(self) -> int:
        return len(self._results.reports)

    @overload
    def __getitem__(self, index: int) -> Agent: ...
    @overload
    def __getitem__(self, index: slice) -> list[Agent]: ...
    def __getitem__(self, index: int | slice) -> Agent | list[Agent]:
        members = range(len(self))
        if isinstance(index, slice):
            return [self._members.agent(member) for member in members[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no member {index}, since the population has {len(self):,}")
        return self._members.agent(members[index])

    def __iter__(self) -> Iterator[Agent]:
        return map(self._members.agent, range(len(self)))

    def __reduce__(self) -> Any:
        raise TypeError("a population cannot be pickled or copied, but list(population) can")

    @property
    def reports(self) -> list[Report | None]:
        """The metrics of each member's latest update, or None if it has not had one."""
        return list(self._results.reports)

    @property
    def errors(self) -> Mapping[int, Exception]:
        """The error of each member that failed in the latest `learn`, by its index."""
        return MappingProxyType(self._results.errors)

    def learn(self, total_timesteps: float, *, progress_bar: bool | None = None) -> "Population":
        """Trains each member for that many more steps, and returns the population.

        A member that fails is reported in the log and in `errors`, and the others go on. If every
        member fails, the first one's error is raised.

        Args:
            total_timesteps: environment steps for each member, which it takes in whole rollouts.
            progress_bar: show one bar for all members. By default, only a notebook shows it.
        """
        timesteps, results = COUNT.parse("total_timesteps", total_timesteps), self._results
        if (is_shown := optional(BOOLEAN).parse("progress_bar", progress_bar)) is None:
            is_shown = notebook_shell() is not None
        results.errors = {}
        with self._progress(timesteps, is_shown=is_shown):
            self._members.learn(timesteps)
        if len(results.errors) == len(self):
            raise results.errors[0]
        return self

    @contextmanager
    def _progress(self, timesteps: int, *, is_shown: bool) -> Iterator[None]:
        done, started = 0, time.perf_counter()
        display = Display(world(), quiet=not is_shown)
        with display.progress("timesteps", 0, timesteps * len(self)) as show:

            def advance(new_timesteps: int, report: Report) -> None:
                nonlocal done
                done += new_timesteps
                rate = done / (time.perf_counter() - started)
                show(report | {"timesteps": done, "steps_per_second": rate})

            self._results.advance = advance if is_shown else None
            yield

    def close(self) -> None:
        """Ends the worker processes and closes the environments. The members stay as they are."""
        self._members.close()
