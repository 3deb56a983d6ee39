"""The statistics of a comparison: a section for each environment, and one for all of them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from fastrl._config.analysis import EVERY_ENV, CompareSettings
from fastrl._config.run import FEWEST_EPISODES_TO_JUDGE
from fastrl._experiments.comparison.entries import Entry
from fastrl._experiments.results import RunResult
from fastrl._experiments.statistics import (
    Interval,
    Scores,
    bootstrap_interval,
    probability_of_improvement,
    summarize,
)
from fastrl._utils.errors import FastRLError, log, suggest

FEWEST_SEEDS = 5
"""With fewer runs, a bootstrap interval is far too narrow to decide anything by."""
_PAIR_RESAMPLES = 2000
# Above this many rows, only the best is set against each of the others.
_MOST_ROWS_FOR_ALL_PAIRS = 4


class Reaching(NamedTuple):
    """How long the runs took to reach a threshold. A run that never did counts as the slowest."""

    reached: int
    steps: float | None
    """The median, which is None unless more than half of the runs have reached the threshold."""
    seconds: float | None


@dataclass(eq=False)
class Row:
    label: str
    entries: list[Entry]
    samples: list[Scores]
    """The scores on each environment of the section."""
    reaching: Reaching | None = None

    def __post_init__(self) -> None:
        self.statistics = summarize(*self.samples)
        self.fewest_runs = min(map(len, self.samples))


class Pair(NamedTuple):
    first: Row
    second: Row
    probability: float
    """That a run of the first has a higher score than a run of the second."""
    interval: Interval | None

    def reversed(self) -> "Pair":
        interval = self.interval and (1 - self.interval[1], 1 - self.interval[0])
        return Pair(self.second, self.first, 1 - self.probability, interval)

    @property
    def verdict(self) -> str:
        fewest = min(self.first.fewest_runs, self.second.fewest_runs)
        if self.interval is None or fewest < FEWEST_SEEDS:
            return "too few seeds to tell"
        if self.interval[0] > 0.5:
            return "better"
        return "worse" if self.interval[1] < 0.5 else "no clear difference"


@dataclass
class Section:
    envs: list[str]
    rows: list[Row]
    metric: str = "episode_return"
    """The metric of the learning curves and of the threshold."""
    threshold: float | None = None
    score_ranges: dict[str, Interval] | None = None
    """In the section for several environments, the returns that count as 0 and 1 in each."""

    def __post_init__(self) -> None:
        scored = [row for row in self.rows if row.fewest_runs]
        self._ranked = sorted(scored, key=lambda row: -row.statistics["iqm"])
        self.pairs = [_pair(*rows) for rows in itertools.combinations(self._ranked, 2)]

    @property
    def title(self) -> str:
        if self.score_ranges is not None:
            return f"All {len(self.envs)} environments"
        return self.envs[0] or "An environment without an id"

    @property
    def shown_pairs(self) -> list[Pair]:
        if len(self._ranked) <= _MOST_ROWS_FOR_ALL_PAIRS:
            return self.pairs
        return [pair for pair in self.pairs if pair.first is self._ranked[0]]

    def pairs_of(self, row: Row) -> list[Pair]:
        """The row against each of the others."""
        own = [pair for pair in self.pairs if row in (pair.first, pair.second)]
        return [pair if pair.first is row else pair.reversed() for pair in own]


def _pair(first: Row, second: Row) -> Pair:
    samples = [
        sample for both in zip(first.samples, second.samples, strict=True) for sample in both
    ]
    interval = bootstrap_interval(probability_of_improvement, *samples, resamples=_PAIR_RESAMPLES)
    return Pair(first, second, float(probability_of_improvement(*samples)), interval)


def _time_to_reach(run: RunResult, metric: str, threshold: float) -> tuple[float, float]:
    """The timesteps and the seconds at which `stop_at_return` would have stopped the run."""
    steps, seconds, episodes, scores = run.series("timesteps", "seconds", "episodes", metric)
    has_reached = scores >= threshold
    if metric == "episode_return":
        has_reached &= episodes >= FEWEST_EPISODES_TO_JUDGE
    if not has_reached.any():
        return math.inf, math.inf
    return steps[has_reached][0], seconds[has_reached][0]


def _reaching(runs: Sequence[RunResult], metric: str, threshold: float) -> Reaching:
    times = np.array([_time_to_reach(run, metric, threshold) for run in runs])
    steps, seconds = (float(x) if math.isfinite(x) else None for x in np.median(times, axis=0))
    return Reaching(int(np.isfinite(times[:, 0]).sum()), steps, seconds)


def _for_env(values: Mapping[str, Any] | None, env: str) -> Any:
    return None if values is None else values.get(env, values.get(EVERY_ENV))


def _section_for_env(env: str, entries: list[Entry], settings: CompareSettings) -> Section:
    threshold = _for_env(settings.threshold, env)
    # The registry is read directly, since making the id would import a module that it names.
    if threshold is None and (spec := gymnasium.registry.get(env)) is not None:
        threshold = spec.reward_threshold
    runs = [run for entry in entries for run in entry.scored]
    all_evaluate = runs and all(run.series("eval_return_mean").size for run in runs)
    metric = "eval_return_mean" if all_evaluate else "episode_return"
    rows = [Row(entry.label, [entry], [np.array(entry.returns)]) for entry in entries]
    for row, entry in zip(rows, entries, strict=True):
        if threshold is not None and entry.scored:
            row.reaching = _reaching(entry.scored, metric, threshold)
    return Section([env], rows, metric, threshold)


def _overall_section(by_env: dict[str, list[Entry]], settings: CompareSettings) -> Section | None:
    by_method: dict[str, list[Entry]] = defaultdict(list)
    for entry in itertools.chain(*by_env.values()):
        if entry.returns:
            by_method[entry.method].append(entry)
    complete = {m: own for m, own in by_method.items() if [e.env for e in own] == list(by_env)}
    if left_out := [e.label for m, own in by_method.items() if m not in complete for e in own]:
        log.warning(
            f"the summary of all environments leaves out {', '.join(left_out)}: a method needs one"
            " group on each environment. If these belong together, give them the same --labels"
        )
    if not complete:
        return None
    ranges = {}
    for env, entries in by_env.items():
        returns = [score for entry in entries for score in entry.returns]
        ranges[env] = _for_env(settings.score_range, env) or (min(returns), max(returns))

    def normalized(entry: Entry) -> Scores:
        low, high = ranges[entry.env]
        if low == high:  # Every run is as good as the best.
            return np.ones(len(entry.returns))
        return np.asarray((np.array(entry.returns) - low) / (high - low))

    rows = [Row(method, own, [normalized(e) for e in own]) for method, own in complete.items()]
    return Section(list(by_env), rows, score_ranges=ranges)


def make_sections(entries: Sequence[Entry], settings: CompareSettings) -> list[Section]:
    by_env: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_env[entry.env].append(entry)
    for name in ("threshold", "score_range"):
        for env in getattr(settings, name) or ():
            if env != EVERY_ENV and env not in by_env:
                raise FastRLError(f"{name} names {env}, which no run is on{suggest(env, by_env)}")
    sections = [_section_for_env(env, own, settings) for env, own in by_env.items()]
    if len(by_env) == 1:
        if settings.score_range is not None:
            log.warning("score_range has no effect, since all the runs are on one environment")
    elif overall := _overall_section(by_env, settings):
        sections.append(overall)
    return sections
