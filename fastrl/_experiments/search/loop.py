"""Keeps a pool's workers busy with trials, until the study has enough of them."""

import math
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastrl._experiments.pool import Asked, Done, Failed, WorkerPool
from fastrl._experiments.search.problem import Facts, TrialResult
from fastrl._utils.errors import RunError, log

if TYPE_CHECKING:
    from fastrl._experiments.search.study import Study

TRIAL_MODULE = "fastrl._experiments.search.trial"
# If this many trials fail before any has trained, the cause is hardly their settings.
_MOST_FAILURES_AT_THE_START = 10


def _call_in_worker(function: str, *arguments: Any) -> Any:
    """Only a worker imports that module, since it loads torch."""
    return getattr(import_module(TRIAL_MODULE), function)(*arguments)


def inspect(pool: WorkerPool, algo: str, env: str, settings: Mapping[str, Any]) -> Facts:
    pool.submit(None, _call_in_worker, "inspect", algo, env, settings)
    (event,) = pool.events()
    if isinstance(event, Failed):
        raise event.error
    facts: Facts = event.value
    return facts


def _describe(study: "Study", number: int, result: TrialResult, trials: int) -> str:
    line = f"{len(study.ended()):>{len(str(trials))}}/{trials}  trial {number}: {result.state}"
    if math.isfinite(result.score):
        line += f" at {result.score:.1f}"
    if (winner := study.winner()) is not None:
        line += f"; the best is trial {winner.number} at {winner.score:.1f}"
    return line


def run_trials(
    study: "Study",
    pool: WorkerPool,
    trials: int,
    machine_settings: Mapping[str, Any],
    say: Callable[[str], None],
) -> None:
    """Another process's running trials do not count, since that process may have been killed."""
    failures, has_trained = 0, study.winner() is not None

    def end(number: int, result: TrialResult) -> None:
        study.end(number, result)
        say(_describe(study, number, result, trials))

    def fill_pool() -> None:
        while study.running < min(pool.size, trials - len(study.ended())):
            number, drawn = study.begin()
            if (known := study.known_result(drawn)) is not None:
                end(number, known)
                continue
            settings = {**study.problem.fixed, **drawn, **machine_settings}
            pool.submit(number, _call_in_worker, "run_trial", study.problem, settings, study.prunes)

    try:
        fill_pool()
        for event in pool.events():
            if isinstance(event, Asked):
                has_trained = True
                pool.answer(event.key, study.should_stop(event.key, *event.value))
                continue
            if isinstance(event, Done):
                result, has_trained = event.value, True
            else:
                assert isinstance(event, Failed)
                cause = str(event.error).partition("\n")[0]
                result, failures = TrialResult("failed", -math.inf, [cause]), failures + 1
                # A traceback is worth its lines once.
                log.warning(
                    "trial %d failed: %s", event.key, cause if failures > 1 else event.error
                )
            end(event.key, result)
            if failures >= _MOST_FAILURES_AT_THE_START and not has_trained:
                raise RunError(f"the first {failures} trials have all failed, so the search stops")
            fill_pool()
    finally:
        study.abandon_running()
