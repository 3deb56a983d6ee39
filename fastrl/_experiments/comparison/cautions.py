"""What could make a comparison mislead its reader."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from fastrl._experiments.comparison.entries import Entry
from fastrl._experiments.comparison.sections import FEWEST_SEEDS
from fastrl._experiments.results import as_number, describe_differences
from fastrl._utils.errors import counted

# Training ends on a whole rollout, so equal budgets give slightly different numbers of steps.
_TOLERATED_STEP_RATIO = 1.05
_MOST_SEEDS_NAMED = 10


def _seeds(seeds: Sequence[Any]) -> str:
    named = ", ".join(map(str, seeds[:_MOST_SEEDS_NAMED]))
    if len(seeds) > _MOST_SEEDS_NAMED:
        named += f" and {len(seeds) - _MOST_SEEDS_NAMED:,} more"
    return f"seed {named}" if len(seeds) == 1 else f"seeds {named}"


def trained_steps(entry: Entry) -> float | None:
    """The median number of timesteps of the finished runs."""
    steps = [as_number(run.summary.get("timesteps")) for run in entry.scored]
    known = [count for count in steps if count >= 0]
    return statistics.median(known) if known else None


def _of_one_entry(entry: Entry) -> Iterator[str]:
    name = entry.label
    if failed := entry.failed_seeds:
        yield f"{name}: {_seeds(failed)} failed, and leaving that out may flatter the statistics"
    if unfinished := entry.unfinished_seeds:
        yield f"{name}: the statistics leave out the unfinished {_seeds(unfinished)}"
    if empty := [run.seed for run in entry.runs if run.has_finished and run.final_return is None]:
        yield f"{name}: the statistics leave out {_seeds(empty)}, in which no episode ended"
    seeds = [str(run.seed) for run in entry.scored]
    if repeated := sorted({seed for seed in seeds if seeds.count(seed) > 1}):
        yield f"{name} has {_seeds(repeated)} more than once, so its intervals are too narrow"
    if len(kinds := set(describe_differences(entry.runs))) > 1:
        yield f"the runs of {name} differ in more than their seed: {'; '.join(sorted(kinds))}"


def _budgets(entries: Sequence[Entry]) -> Iterator[str]:
    steps = {entry: count for entry in entries if (count := trained_steps(entry))}
    names = ("total_timesteps", "total_episodes")
    asked = {tuple(entry.scored[0].settings.get(name) for name in names) for entry in steps}
    if len(asked) > 1 or (
        steps and max(steps.values()) > _TOLERATED_STEP_RATIO * min(steps.values())
    ):
        listed = ", ".join(f"{entry.label} {count:,.0f}" for entry, count in steps.items())
        yield f"the budgets differ, so the final returns come after different timesteps: {listed}"


def _of_one_env(entries: Sequence[Entry]) -> Iterator[str]:
    yield from _budgets(entries)
    runs = [run for entry in entries for run in entry.scored]
    if len({run.was_evaluated for run in runs}) > 1:
        without = [e.label for e in entries if not all(run.was_evaluated for run in e.scored)]
        yield (
            f"runs of {', '.join(without)} had no final evaluation, so their training returns are"
            " compared with the evaluations of the other runs"
        )
    for name in ("env_kwargs", "env_wrapper", "max_episode_steps", "eval_env", "eval_env_kwargs"):
        if len({run.settings[name] for run in runs if name in run.settings}) > 1:
            yield f"the runs differ in {name}, so their returns may not measure the same task"
    lone = [entry.runs[0] for entry in entries if entry.folder == entry.runs[0].path]
    if len(set(describe_differences(lone))) < len(lone):
        yield "to treat runs that differ only in their seed as a group, name the folder they are in"


def cautions(entries: Sequence[Entry]) -> Iterator[str]:
    for entry in entries:
        yield from _of_one_entry(entry)
    envs = dict.fromkeys(entry.env for entry in entries)
    for env in envs:
        for caution in _of_one_env([entry for entry in entries if entry.env == env]):
            yield f"on {env}, {caution}" if len(envs) > 1 else caution
    if few := [entry for entry in entries if len(entry.returns) < FEWEST_SEEDS]:
        listed = ", ".join(f"{e.label} has {counted(len(e.returns), 'seed')}" for e in few)
        yield (
            f"too few seeds to tell: {listed}. With fewer than {FEWEST_SEEDS}, bootstrap intervals"
            " are far too narrow; aim for 10 or more"
        )
