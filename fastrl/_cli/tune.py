"""`fastrl tune`: runs a search, and then checks its winner on seeds that it has not seen.

This process loads no torch. It only talks to Optuna, while worker processes train.
"""

import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastrl._cli.given_modules import allow_given_modules
from fastrl._cli.group import train_group
from fastrl._cli.train_flags import BUDGET, GivenSettings
from fastrl._cli.tune_flags import DEFAULT_TIMESTEPS, GivenSearch
from fastrl._config.base import MACHINE_SETTINGS
from fastrl._config.fields import plain_value
from fastrl._config.group import format_seeds
from fastrl._config.registry import parse_for
from fastrl._config.search import FIRST_TRIAL_SEED, TuneSettings
from fastrl._distributed.base import SINGLE_PROCESS
from fastrl._experiments.pool import WorkerPool, most_workers
from fastrl._experiments.results import read_summary
from fastrl._experiments.search.builtin_spaces import builtin_space
from fastrl._experiments.search.loop import TRIAL_MODULE, inspect, run_trials
from fastrl._experiments.search.problem import Facts, Problem
from fastrl._experiments.search.search_dir import SearchFolder
from fastrl._experiments.search.space import parse_space
from fastrl._training.runs.progress import Display
from fastrl._training.runs.run_dir import is_group_folder
from fastrl._utils.errors import FastRLError, RunError, counted, log
from fastrl._utils.files import write_atomically
from fastrl._utils.optional import import_extra
from fastrl._utils.resources import usable_cpus

if TYPE_CHECKING:
    from fastrl._experiments.search.study import Study

Say = Callable[[str], None]


def _define_problem(given: GivenSearch, facts: Facts) -> Problem:
    algo, space = given.trial.task["algo"], given.space
    values = {"preset": True} | {n: plain_value(v) for n, v in given.trial.agent.items()}
    if not any(values.get(name) or name in (space or ()) for name in BUDGET):
        values["total_timesteps"] = facts.preset_timesteps or DEFAULT_TIMESTEPS
    if space is None:
        space = parse_space(algo, builtin_space(algo, given.pinned | facts.pointless, values))
    if not space:
        raise FastRLError("the flags fix every setting of the built-in space: pass --space")
    fixed = {n: value for n, value in values.items() if n not in (*space, *MACHINE_SETTINGS)}
    s = given.settings
    return Problem(algo, facts.env, fixed, space, s.seeds_per_trial, s.trial_episodes)


def _opening_lines(problem: Problem, facts: Facts, trials: int, workers: int) -> Iterator[str]:
    yield (
        f"searching {problem.algo} on {problem.env}: {counted(trials, 'trial')} of up to"
        f" {counted(problem.seeds, 'seed')}, {workers} at a time"
    )
    yield from (f"  {name}: {values}" for name, values in problem.space.items())
    has_preset = problem.fixed["preset"] and facts.preset_timesteps is not None
    shared = [f"{name}={value}" for name, value in problem.fixed.items() if name != "preset"]
    shared.append(f"the {'preset' if has_preset else 'defaults'} for the other settings")
    yield f"every trial has {', '.join(shared)}"


def _open(problem: Problem, s: TuneSettings) -> tuple["Study", SearchFolder]:
    from fastrl._experiments.search.study import Study

    label = f"{problem.algo}_{problem.env}"
    study_in = partial(Study, problem, name=s.study or label, seed=s.seed, prune=s.prune)
    # A storage that cannot be used must leave no folder behind.
    study = None if s.storage is None else study_in(s.storage)
    path = None if s.run_dir is None else Path(s.run_dir).expanduser()
    folder = SearchFolder(path, f"tune_{label}")
    with folder.turn():
        folder.require_unused_or_same(problem)
        study = study or study_in(str(folder.journal))
        folder.write_description(problem)
    return study, folder


def _search(given: GivenSearch, say: Say) -> tuple["Study", SearchFolder]:
    s, trial, cores = given.settings, given.trial, usable_cpus()
    threads = trial.agent.get("threads")
    workers = min(s.workers or most_workers(cores // (threads or 1)), s.trials)
    machine = {name: value for name, value in trial.agent.items() if name in MACHINE_SETTINGS}
    machine["threads"] = threads or max(cores // workers, 1)
    with WorkerPool(workers, [TRIAL_MODULE]) as pool:
        import_extra("optuna", "optuna", "tune", "tune")
        settings = {name: plain_value(value) for name, value in trial.agent.items()}
        facts = inspect(pool, trial.task["algo"], trial.task["env"], settings | machine)
        problem = _define_problem(given, facts)
        for warning in facts.warnings:
            if not warning.startswith(tuple(problem.space)):  # No trial has that value.
                log.warning("%s", warning)
        study, folder = _open(problem, s)
        for line in (*_opening_lines(problem, facts, s.trials, workers), f"folder: {folder.path}"):
            say(line)
        if earlier := len(study.ended()):
            say(f"resuming after {counted(earlier, 'trial')}")
        try:
            run_trials(study, pool, s.trials, machine, say)
        except KeyboardInterrupt:
            flag = shlex.join(["--run-dir", str(folder.path)])
            log.warning("the search is saved: to go on, repeat the command with %s", flag)
            raise
        finally:
            write_atomically(folder.trials, study.as_csv().encode())
    return study, folder


def _check(given: GivenSearch, problem: Problem, best: dict[str, Any], group: Path) -> Any:
    """Trains a group with the `best` settings, or resumes it. Returns the group's summary."""
    s = given.settings
    machine = {name: v for name, v in given.trial.agent.items() if name in MACHINE_SETTINGS}
    run = {"resume" if is_group_folder(group) else "run_dir": str(group)}
    flags = GivenSettings(
        task={"algo": problem.algo, "env": problem.env, "workers": s.workers},
        run=run | {"eval_episodes": s.eval_episodes, "quiet": True},
        agent=parse_for(problem.algo, best) | machine,
        seeds=tuple(range(s.check_seeds)),
    )
    try:
        train_group(flags, SINGLE_PROCESS)
    except RunError as error:
        if read_summary(group).get("mean") is None:
            raise
        log.warning("the winner's settings are not reliable: %s", error)
    return read_summary(group)


def _describe_check(check: dict[str, Any]) -> str:
    returns = [score for score in check["returns"] if score is not None]
    line = f"on {counted(len(returns), 'unseen seed')}: mean return {check['mean']:.1f}"
    if check["ci95"] is not None:
        low, high = check["ci95"]
        line += f" (95% interval {low:.1f} to {high:.1f}), lowest {min(returns):.1f}"
    if failed := len(check["failed"]):
        line += f", without {counted(failed, 'seed')} that failed"
    return line


def tune(given: GivenSearch) -> None:
    started, say = time.perf_counter(), Display(SINGLE_PROCESS, quiet=given.settings.quiet).say
    allow_given_modules(given.trial)
    study, folder = _search(given, say)
    with folder.turn():
        problem, winner, states = study.problem, study.winner(), Counter(study.states())
        counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
        if winner is None:
            raise RunError(f"no trial reached its end ({counts}): {folder.trials} has the causes")
        best = problem.fixed | winner.settings
        folder.write_best({"algo": problem.algo, "env": problem.env, **best})
        say(f"{counted(states.total(), 'trial')}: {counts}")
        say(f"trial {winner.number} wins, with {winner.score:.1f} on the search's own seeds:")
        for name in problem.space:
            say(f"  {name} = {winner.settings[name]}")
        seeds = range(given.settings.check_seeds)
        say(f"checking it with --seeds {format_seeds(seeds)} in {folder.best_group}")
        check = _check(given, problem, best, folder.best_group)
        folder.write_summary(
            {
                "algo": problem.algo,
                "env": problem.env,
                "trials": states.total(),
                "states": dict(states),
                "best_trial": winner.number,
                "best_settings": winner.settings,
                "search_score": winner.score,
                "search_seeds": [FIRST_TRIAL_SEED + index for index in range(problem.seeds)],
                **{name: check[name] for name in ("seeds", "returns", "mean", "iqm", "ci95")},
                "wall_seconds": time.perf_counter() - started,
            }
        )
    say(_describe_check(check))
    say(f"to train with it: {shlex.join(['fastrl', 'train', '--config', str(folder.best_config)])}")
