"""What the worker processes of a search do. This module loads torch."""

import logging
import math
import statistics
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from fastrl._config.presets import NO_PRESET
from fastrl._config.registry import parse_for
from fastrl._config.search import FIRST_TRIAL_SEED
from fastrl._experiments import worker
from fastrl._experiments.search.problem import Facts, Problem, TrialResult
from fastrl._training.agent import Agent, internals_of
from fastrl._training.agents import AGENTS
from fastrl._training.evaluation import SIDE_BY_SIDE, evaluate
from fastrl._training.preset_choice import choose_preset
from fastrl._utils.errors import RunError, log


def _make_agent(algo: str, env: str, settings: Mapping[str, Any]) -> Agent:
    # Without `preset`, an agent warns of what the preset fills in, which the search says itself.
    return AGENTS[algo](env, **{"preset": True, **settings})


def inspect(algo: str, env: str, settings: Mapping[str, Any]) -> Facts:
    """Makes one agent, so that bad input is one error and not one for each trial."""
    with _collecting_warnings() as warnings, closing(_make_agent(algo, env, settings)) as made:
        agent = internals_of(made)
        env = agent.env_id or env
        pointless = set(agent.settings.unused(continuous=agent.policy.distribution.gaussian))
        if agent.require_env_factory().fixed_count is not None:
            pointless.add("n_envs")
        if getattr(agent.settings, "desired_kl", None) is not None:
            pointless.add("learning_rate")
        if getattr(agent.settings, "use_sde", False):  # Its noise has another scale.
            pointless.add("log_std_init")
    preset = choose_preset(algo, env, parse_for(algo, settings) | {"preset": True}, 1).preset
    return Facts(env, pointless, None if preset is NO_PRESET else preset.timesteps, warnings)


@contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
    """Keeps warnings out of the log, since poor settings are to be expected in a search."""
    texts: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and record.getMessage() not in texts:
            texts.append(record.getMessage())
        return False

    log.addFilter(collect)
    try:
        yield texts
    finally:
        log.removeFilter(collect)


def _score(agent: Agent, episodes: int, seed: int) -> float:
    """It plays on the training backend, and the same episodes in every trial."""
    envs = internals_of(agent).require_env_factory()
    side_by_side = episodes if envs.backend in ("native", "numba") else SIDE_BY_SIDE
    score = evaluate(agent, envs, episodes, side_by_side, seed).mean
    if not math.isfinite(score):
        raise RunError(f"the mean return is {score}")
    return score


def _scores(
    problem: Problem, settings: Mapping[str, Any], prune: bool
) -> Generator[tuple[int, float], None, None]:
    """Yields how many halves of a run have been trained, and the mean return so far."""
    returns = []
    for index in range(problem.seeds):
        seed = FIRST_TRIAL_SEED + index
        with closing(_make_agent(problem.algo, problem.env, {**settings, "seed": seed})) as agent:
            budget, looks_halfway = internals_of(agent).settings.budget, prune and index == 0
            with closing(
                agent.iterate(budget.timesteps, total_episodes=budget.episodes)
            ) as reports:
                for report in reports:
                    if (
                        looks_halfway
                        and budget.share(report["timesteps"], report["episodes"]) >= 0.5
                    ):
                        looks_halfway = False
                        yield 1, _score(agent, problem.episodes, seed)
            returns.append(_score(agent, problem.episodes, seed))
        yield 2 * len(returns), statistics.fmean(returns)


def run_trial(problem: Problem, settings: Mapping[str, Any], prune: bool) -> TrialResult:
    """Trains one seed after another. Whenever it has a score, it asks whether to stop."""
    with _collecting_warnings() as warnings, closing(_scores(problem, settings, prune)) as scores:
        try:
            for halves, score in scores:
                if halves < 2 * problem.seeds and worker.ask((halves, score)):
                    return TrialResult("pruned", score, warnings)
        except RunError as error:
            return TrialResult("diverged", -math.inf, [str(error), *warnings])
    return TrialResult("complete", score, warnings)
