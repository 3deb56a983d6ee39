"""The Optuna study of a search. Importing this module needs Optuna."""

import csv
import io
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from fastrl._experiments.search.problem import Problem, TrialResult
from fastrl._utils.errors import FastRLError, RunError
from fastrl._utils.signals import deferring_signals

_ENDED = (TrialState.COMPLETE, TrialState.PRUNED)
_STORAGE_ERRORS = (OSError, SQLAlchemyError, optuna.exceptions.OptunaError)
# Opening also meets a database's missing driver or old schema, and a file that is no journal.
_OPENING_ERRORS = (*_STORAGE_ERRORS, ImportError, RuntimeError, ValueError, LookupError, TypeError)
_OPENING_ATTEMPTS = 3
_JOURNAL_START = b'{"op_code"'
_RECENT_RIVALS = 11


class Winner(NamedTuple):
    number: int
    score: float
    settings: dict[str, Any]


class _RecentRivalsPruner(optuna.pruners.BasePruner):
    """A trial goes on if it is in the best third of the latest trials that have come as far.

    Optuna's own pruners compare a trial with all the earlier ones. Once the sampler has found good
    settings, nearly every trial beats the poor trials of the start, and is trained to its end.
    """

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        step = trial.last_step
        assert step is not None
        others = [
            other for other in study.get_trials(deepcopy=False) if other.number != trial.number
        ]
        scores = [
            other.intermediate_values[step] for other in others if step in other.intermediate_values
        ]
        rivals = scores[-_RECENT_RIVALS:]
        better = sum(score > trial.intermediate_values[step] for score in rivals)
        return 3 * better > len(rivals)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_JOURNAL_START))


def _open_storage(location: str) -> optuna.storages.BaseStorage:
    if "://" not in location:
        path = Path(location).expanduser()
        if path.suffix in (".db", ".sqlite", ".sqlite3"):
            raise ValueError(f"give an SQLite database as a URL, sqlite:///{path}")
        # Optuna would append to any other file before it noticed.
        if path.exists() and not _JOURNAL_START.startswith(_start_of(path)):
            raise ValueError(f"{path} is not a journal file of Optuna's")
        path.parent.mkdir(parents=True, exist_ok=True)
        return optuna.storages.JournalStorage(JournalFileBackend(str(path)))
    # Of two machines that create the database's tables at the same moment, one fails.
    for _ in range(_OPENING_ATTEMPTS - 1):
        try:
            return optuna.storages.RDBStorage(location)
        except SQLAlchemyError:
            time.sleep(0.3)
    return optuna.storages.RDBStorage(location)


@contextmanager
def _using_storage() -> Iterator[None]:
    try:
        with deferring_signals():
            yield
    except _STORAGE_ERRORS as error:
        raise RunError(f"the search's storage has failed: {_first_line(error)}") from None


class Study:
    """Trials go by their numbers. Other processes may be adding trials to the same storage."""

    def __init__(self, problem: Problem, location: str, name: str, seed: int, prune: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.problem, self._seed, self.prunes = problem, seed, prune
        self._running: dict[int, optuna.Trial] = {}
        try:
            self._study = optuna.create_study(
                storage=_open_storage(location),
                study_name=name,
                direction="maximize",
                pruner=_RecentRivalsPruner(),
                load_if_exists=True,
            )
        except _OPENING_ERRORS as error:
            # The message leaves out the location, since a URL may hold a password.
            raise FastRLError(f"cannot open the storage: {_first_line(error)}") from None
        with _using_storage():
            # The order matters: another process describes the search before it adds a trial.
            has_trials = bool(self._study.get_trials(deepcopy=False))
            stored = self._study.user_attrs.get("search")
            if stored is None and not has_trials:
                self._study.set_user_attr("search", stored := problem.described())
        problem.require_same(stored or {}, f"the study {name}", "name a new one with --study")

    def ended(self) -> list[FrozenTrial]:
        """A trial that was interrupted has no score, so it does not count."""
        with _using_storage():
            return self._study.get_trials(deepcopy=False, states=_ENDED)

    def states(self) -> list[str]:
        return [_state_of(trial) for trial in self.ended()]

    @property
    def running(self) -> int:
        """How many trials this process is running."""
        return len(self._running)

    def begin(self) -> tuple[int, dict[str, Any]]:
        """Returns a new trial's number and its settings."""
        with _using_storage():
            trial = self._study.ask()
            self._running[trial.number] = trial
            # With one sampler, a resumed search or a second machine would repeat the first trials.
            (seed,) = np.random.SeedSequence([self._seed, trial.number]).generate_state(1)
            self._study.sampler = optuna.samplers.TPESampler(seed=int(seed))
            settings = {name: own.suggest(trial, name) for name, own in self.problem.space.items()}
            trial.set_user_attr("settings", settings)
        return trial.number, settings

    def known_result(self, settings: dict[str, Any]) -> TrialResult | None:
        """The same settings and seeds give the same score, so they need not be trained again."""
        for trial in self.ended():
            state = trial.user_attrs["outcome"]["state"]
            is_final = state in ("complete", "diverged") or (state == "pruned" and self.prunes)
            if is_final and trial.user_attrs["settings"] == settings:
                return TrialResult(state, _score_of(trial), [f"the same as trial {trial.number}"])
        return None

    def should_stop(self, number: int, step: int, score: float) -> bool:
        """`step` counts the halves of a run that the trial has trained."""
        with _using_storage():
            self._running[number].report(score, step)
            return self.prunes and self._running[number].should_prune()

    def end(self, number: int, result: TrialResult) -> None:
        """To Optuna, a trial that has diverged or failed is pruned.

        Its sampler would learn nothing from a failed trial, and it would rank a complete trial
        above every pruned one, even with a score of minus infinity.
        """
        with _using_storage():
            trial = self._running.pop(number)
            trial.set_user_attr("outcome", {"state": result.state, "messages": result.messages})
            if result.state == "complete":
                self._study.tell(trial, result.score)
            else:
                self._study.tell(trial, state=TrialState.PRUNED)

    def abandon_running(self) -> None:
        with _using_storage():
            while self._running:
                self._study.tell(self._running.popitem()[1], state=TrialState.FAIL)

    def winner(self) -> Winner | None:
        """The best complete trial and, of several that tie, the first."""
        complete = [trial for trial in self.ended() if trial.state == TrialState.COMPLETE]
        if not complete:
            return None
        best = max(complete, key=_score_of)
        return Winner(best.number, _score_of(best), best.user_attrs["settings"])

    def as_csv(self) -> str:
        text = io.StringIO()
        names = ["trial", "state", "score", "seeds_trained", "seconds", *self.problem.space]
        table = csv.writer(text, lineterminator="\n")
        table.writerow([*names, "messages"])
        for trial in self.ended():
            is_complete = trial.state == TrialState.COMPLETE
            seeds = self.problem.seeds if is_complete else (trial.last_step or 0) / 2
            seconds = trial.duration and round(trial.duration.total_seconds(), 2)
            settings = [trial.user_attrs["settings"][name] for name in self.problem.space]
            cells = [trial.number, _state_of(trial), _score_of(trial), seeds, seconds, *settings]
            table.writerow([*cells, "; ".join(trial.user_attrs["outcome"]["messages"])])
        return text.getvalue()


def _state_of(trial: FrozenTrial) -> str:
    return str(trial.user_attrs["outcome"]["state"])


def _score_of(trial: FrozenTrial) -> float:
    has_score = _state_of(trial) in ("complete", "pruned")
    return trial.value if has_score and trial.value is not None else -math.inf
