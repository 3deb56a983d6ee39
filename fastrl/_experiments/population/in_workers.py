"""Members that train side by side in worker processes.

A member stays in its worker from one `learn` to the next, because a copy of an agent cannot take
along the episodes of every environment, such as MuJoCo's. The parent keeps a copy too. That is what
the user gets, and it goes to the worker only if the user has changed it, or if the worker has died.
"""

import hashlib
import pickle
import time
from enum import Enum

import cloudpickle
import torch

from fastrl._envs.gym.registrations import install_registrations, pack_registrations
from fastrl._experiments import worker
from fastrl._experiments.pool import Asked, Done, Event, Failed, WorkerPool
from fastrl._experiments.population.members import Members, Results
from fastrl._experiments.population.recipe import Recipe
from fastrl._training.agent import Agent, internals_of
from fastrl._training.callbacks import Report, Run
from fastrl._training.checkpoint.format import Snapshot
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.signals import deferring_signals

_SECONDS_BETWEEN_REPORTS = 0.25

# A worker's recipe, and its members.
_recipe: Recipe | None = None
_residents: dict[int, Agent] = {}


class _Request(Enum):
    RECIPE, AGENT = range(2)


def _resident(member: int, is_changed: bool) -> Agent:
    global _recipe
    if _recipe is None:
        recipe, registrations, threads = worker.ask(_Request.RECIPE)
        _recipe = pickle.loads(recipe)
        install_registrations(registrations)
        torch.set_num_threads(threads)
    assert _recipe is not None
    if is_changed and member in _residents:
        _residents.pop(member).close()
    if member not in _residents:
        pickled = worker.ask(_Request.AGENT)
        _residents[member] = _recipe.make(member) if pickled is None else pickle.loads(pickled)
    return _residents[member]


def _learn(member: int, timesteps: int, is_changed: bool) -> tuple[bytes, FastRLError | None]:
    """Runs in a worker. Returns the pickled agent, and the error if it has failed."""
    agent, error = _resident(member, is_changed), None
    latest, seen, due = None, agent.num_timesteps, 0.0

    def may_go_on() -> bool:
        """It also tells the parent of the progress."""
        nonlocal seen, due
        new, seen = agent.num_timesteps - seen, agent.num_timesteps
        due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        return bool(worker.ask((new, latest)))

    def on_update(run: Run, report: Report) -> None:
        nonlocal latest
        latest = report
        if time.monotonic() > due and not may_go_on():
            run.stop()

    try:
        agent.learn(timesteps, on_update)
    except Exception as failure:
        error = worker.as_fastrl_error(failure)
    may_go_on()
    return cloudpickle.dumps(agent), error


def _fingerprint(agent: Agent) -> bytes:
    """It changes with anything that training depends on."""
    internals = internals_of(agent)
    counters, tensors = internals.state_copy()
    stored = Snapshot({}, tensors).to_bytes(internals.replay_tensors(wanted=True))
    facts = (counters | {"predictions": 0}, internals.settings)
    return hashlib.sha256(repr(facts).encode() + stored).digest()


class InWorkers(Members):
    def __init__(self, recipe: Recipe, results: Results, workers: int, threads: int) -> None:
        self._recipe, self._results, self._size, self._threads = recipe, results, workers, threads
        try:
            self._pickled_recipe = cloudpickle.dumps(recipe)
        except Exception as error:
            raise pickle.PicklingError(str(error)) from error
        self._pool: WorkerPool | None = None
        self._pickled: dict[int, bytes] = {}
        """Each member as it was at the end of its latest task."""
        self._agents: dict[int, Agent] = {}
        self._fingerprints: dict[int, bytes] = {}
        """Those of the user's agents, from when they were last equal to their worker's."""
        self._changed: set[int] = set()
        self._is_stopping = False

    def _warn(self, member: int, text: str) -> None:
        with self._results.warnings_of(member):
            log.warning("%s", text)

    def agent(self, member: int) -> Agent:
        if member not in self._agents:
            self._refresh(member)
        return self._agents[member]

    def _refresh(self, member: int) -> None:
        """The user's agent stays the same object."""
        with self._results.warnings_of(member):
            pickled = self._pickled.get(member)
            latest = self._recipe.make(member) if pickled is None else pickle.loads(pickled)
        agent = self._agents.setdefault(member, latest)
        if agent is not latest:
            agent.close()
            vars(agent).update(vars(latest))
        self._fingerprints[member] = _fingerprint(agent)

    def learn(self, timesteps: int) -> None:
        pool = self._pool = self._pool or WorkerPool(self._size, [__name__], self._warn)
        self._changed = {
            m for m, a in self._agents.items() if _fingerprint(a) != self._fingerprints[m]
        }
        for member in range(len(self._recipe)):
            arguments = (member, timesteps, member in self._changed)
            pool.submit(member, _learn, *arguments, worker=member % self._size)
        self._is_stopping = False
        try:
            self._follow(pool)
        except KeyboardInterrupt:
            # The running members stop after their present update, and keep what they have learnt.
            self._is_stopping = True
            pool.drop_queued_tasks()
            self._follow(pool)
            raise
        finally:
            if pool.has_tasks:  # The user has interrupted again, and will not wait.
                self._pool = None
                pool.close()

    def _follow(self, pool: WorkerPool) -> None:
        while pool.has_tasks:
            with deferring_signals():  # No message may be lost between its arrival and its use.
                for event in pool.poll():
                    self._handle(pool, event)

    def _handle(self, pool: WorkerPool, event: Event) -> None:
        member = event.key
        if isinstance(event, Failed):
            self._results.fail(member, event.error)
        elif isinstance(event, Asked):
            pool.answer(member, self._answer(member, event.value))
        elif isinstance(event, Done):
            self._pickled[member], error = event.value
            if member in self._agents:
                self._refresh(member)
            if error is not None:
                self._results.fail(member, error)

    def _answer(self, member: int, request: _Request | tuple[int, Report | None]) -> object:
        if request is _Request.RECIPE:
            return self._pickled_recipe, pack_registrations(), self._threads
        if request is _Request.AGENT:
            if member in self._changed:
                return cloudpickle.dumps(self._agents[member])
            return self._pickled.get(member)
        new_timesteps, report = request
        if report is not None:
            self._results.reports[member] = report
            if self._results.advance:
                self._results.advance(new_timesteps, report)
        return not self._is_stopping

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()
        for agent in self._agents.values():
            agent.close()
