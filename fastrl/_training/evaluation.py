"""Evaluates an agent on whole episodes, and gives the mean return with its confidence interval."""

import math
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastrl._config.fields import BOOLEAN, COUNT, NATURAL, optional
from fastrl._distributed.base import SINGLE_PROCESS, Communicator
from fastrl._envs.factory import EnvFactory, EnvRequest
from fastrl._envs.finite_check import FiniteCheckedEnvs
from fastrl._envs.frame_stack import with_input_layout
from fastrl._envs.global_generators import GlobalGenerators
from fastrl._envs.make import original_factory
from fastrl._envs.registry import resolve
from fastrl._envs.scores import GAME_OVER, Score, Scorekeeper, Totals
from fastrl._envs.spaces import Array
from fastrl._envs.vec_env import VecEnv
from fastrl._envs.wrapper_statistics import borrowing, warn_of_changed_rewards
from fastrl._training.agent import Agent, internals_of
from fastrl._training.internals import AgentInternals
from fastrl._training.opponent_pool import RandomOpponents
from fastrl._utils.errors import RunError, counted, log
from fastrl._utils.seeding import RngStream, first_env_seed, stream_key

_CONFIDENCE = 0.95


def _central_mass(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) * tan(angle)) for Student's t, by its finite series."""
    cosine, odd = math.cos(angle), freedom % 2
    term, total = cosine**odd, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total


def margin_of_error(sample_std: float, count: int) -> float:
    """Half the width of the 95% Student interval for the mean of `count` values, at least two."""
    # Beyond this the quantile changes by less than a part in ten thousand.
    freedom = min(count - 1, 20_000)
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if _central_mass(middle, freedom) < _CONFIDENCE else (low, middle)
        )
    return math.sqrt(freedom) * math.tan(low) * sample_std / math.sqrt(count)


# Without a time limit, a policy that goes in circles would be evaluated for ever.
_UNLIMITED_EPISODE_STEPS = 10_000
# A time limit may bound only a life. Real games end long before this many.
_MOST_LIVES = 1_000
SIDE_BY_SIDE = 8


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `fastrl.evaluate`."""

    returns: Array
    """Each episode's undiscounted return, or the score that the environment records for it."""
    lengths: Array
    """Each episode's number of steps."""

    @property
    def mean(self) -> float:
        """The mean of the returns."""
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns."""
        return float(self.returns.std())

    @property
    def confidence_interval(self) -> tuple[float, float] | None:
        """Student's 95% interval for the mean return, or None after a single episode."""
        if (count := len(self.returns)) < 2:
            return None
        margin = margin_of_error(float(self.returns.std(ddof=1)), count)
        return self.mean - margin, self.mean + margin

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.6g}, std={self.std:.6g}, episodes={len(self.returns)})"


def describe(evaluation: Evaluation) -> str:
    interval = evaluation.confidence_interval
    bounds = f" (95% interval {interval[0]:.1f} to {interval[1]:.1f})" if interval else ""
    return (
        f"mean return {evaluation.mean:.1f}{bounds}, std {evaluation.std:.1f},"
        f" over {counted(len(evaluation.returns), 'episode')}"
    )


def evaluate(
    agent: Agent,
    env: Any = None,
    episodes: int = 100,
    n_envs: int = SIDE_BY_SIDE,
    seed: int = 0,
    *,
    deterministic: bool = True,
    max_episode_steps: int | None = None,
) -> Evaluation:
    """Plays whole episodes and returns their results. It changes nothing that the agent has learnt.

    Each episode has its own seed and is played to its end, so that short ones are not favoured. In
    a multi-agent environment, an episode's return is the mean over its agents. An agent that learnt
    by self-play controls one player, against opponents who move at random.

    If the environment gives `info["episode"]`, that is the result, and a game with several lives
    is one episode. Wrappers such as `NormalizeObservation` get their statistics from training.

    Args:
        agent: a fastrl agent.
        env: anything that an agent takes as `env`. None is the agent's own, with its settings. An
            id runs on Gymnasium's implementation, whichever backend trained the agent, and gets
            the agent's `env_wrapper`.
        episodes: how many episodes to play.
        n_envs: the most instances of an id or a function that run side by side.
        seed: decides the episodes, and any sampled actions.
        deterministic: take the most likely actions. Otherwise they are sampled.
        max_episode_steps: truncates episodes at this length. Without it, an environment that
            declares no time limit is truncated at 10,000 steps, with a warning.
    """
    internals = internals_of(agent)
    episodes, n_envs = COUNT.parse("episodes", episodes), COUNT.parse("n_envs", n_envs)
    seed, deterministic = NATURAL.parse("seed", seed), BOOLEAN.parse("deterministic", deterministic)
    asked_limit = optional(COUNT).parse("max_episode_steps", max_episode_steps)
    return evaluate_on(
        SINGLE_PROCESS, internals, env, episodes, n_envs, seed, deterministic, asked_limit
    )


def evaluate_on(
    comm: Communicator,
    agent: AgentInternals,
    env: Any,
    episodes: int,
    n_envs: int,
    seed: int,
    deterministic: bool = True,
    asked_limit: int | None = None,
) -> Evaluation:
    """Each rank plays its share of the episodes, and all get the whole result."""
    with GlobalGenerators(seed, "evaluation").swapped_in():
        env_factory = _env_factory_for(agent, env)
    limit = asked_limit or (None if env_factory.has_time_limit else _UNLIMITED_EPISODE_STEPS)
    start, stop = (episodes * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    first_seed = first_env_seed(seed, RngStream.EVALUATION_ENVS)
    batches: list[_Batch] = []
    if start < stop:
        policy = agent.policy
        plays_one_agent = policy.task_spec.self_play or env_factory.is_turn_based
        request = EnvRequest(
            policy.layout.codec.without_privileged_state(),
            opponents=RandomOpponents(policy) if plays_one_agent else None,
        )
        with (
            GlobalGenerators(seed, "evaluation", start).swapped_in(),
            closing(env_factory.make(min(n_envs, stop - start), request)) as opened,
            _with_trained_statistics(agent, opened),
            agent.backend.for_torch(),
        ):
            if opened.scorekeeper is not None:
                opened.scorekeeper.plays_whole_games = True
                has_lives = agent.trainer.counters.games.has_unmarked_lives
                opened.scorekeeper.expects_scores = has_lives and env_factory is agent.env_factory
            envs = with_input_layout(opened, policy.layout)
            for first in range(start, stop, width := envs.count // envs.agents):
                key = (
                    None if deterministic else stream_key(seed, RngStream.EVALUATION_ACTIONS, first)
                )
                own_seed, count = first_seed + first * envs.agents, min(width, stop - first)
                batches.append(_play(agent, envs, own_seed, count, key, limit))
            _warn_of_scores(opened, any(batch.has_scores for batch in batches))
    batches = comm.reduce(batches, list.__add__)
    returns = np.concatenate([batch.returns for batch in batches])
    lengths = np.concatenate([batch.lengths for batch in batches])
    unfinished = np.concatenate([batch.unfinished for batch in batches])
    if asked_limit is None and unfinished.any():
        log.warning(
            f"{env_factory.name} declares no time limit, so {unfinished.sum()} of {episodes}"
            f" episodes were truncated at {limit:,} steps; set max_episode_steps to choose another"
            " length"
        )
    return Evaluation(returns, lengths)


def _env_factory_for(agent: AgentInternals, env: Any) -> EnvFactory:
    if isinstance(env, EnvFactory):
        env_factory = env
    elif env is None:
        env_factory = agent.require_env_factory().original
    elif isinstance(env, str) or env is agent.env_source:
        env = resolve(env, {"strict": agent.settings.strict})
        is_atari = bool(agent.settings.atari_preprocessing)
        env_factory = original_factory(env, agent.settings.env_wrapper, atari=is_atari)
    else:
        env_factory = original_factory(env)
        env_factory.warn_if_unwrapped(agent.settings.env_wrapper)
    agent.policy.layout.codec.require_spaces(env_factory.name, env_factory.spaces)
    if agent.env_factory is not None and env_factory.shares_object_with(agent.env_factory):
        agent.trainer.restart_episodes()
    return env_factory


def _with_trained_statistics(agent: AgentInternals, envs: VecEnv) -> AbstractContextManager[None]:
    if not agent.trainer.counters.timesteps:
        return nullcontext()
    collector = agent.trainer.state.collector
    trained = {} if collector is None else collector.host_envs.wrapper_statistics()
    return borrowing(envs.name, envs.wrapped_envs, trained)


def _warn_of_scores(envs: VecEnv, has_scores: bool) -> None:
    if not has_scores:
        warn_of_changed_rewards(envs.name, envs.wrapped_envs)
    if envs.scorekeeper is not None and envs.scorekeeper.resumed_games:
        log.warning(
            f"a reset of {envs.name} does not start a new game, so some evaluated games had begun"
            " earlier; evaluate on an id or a function to have only new ones"
        )


class _Batch(NamedTuple):
    returns: Array
    lengths: Array
    unfinished: Array
    """Which of the episodes the limit truncated."""
    has_scores: bool


def _play(
    agent: AgentInternals,
    envs: VecEnv,
    seed: int,
    count: int,
    noise_key: int | None,
    limit: int | None,
) -> _Batch:
    """Plays an episode, or a whole game, in each of the first `count` environments."""
    checked, games = FiniteCheckedEnvs(envs), _Games(envs, count)
    checked.reset(seed, one_episode=True)
    rewards, valid = (
        column.reshape(-1, envs.agents)[:count]
        for column in (envs.buffers.rewards, envs.buffers.valid)
    )
    returns, took_part = np.zeros(rewards.shape), np.zeros(rewards.shape, bool)
    lengths, running, step = np.zeros(count, np.int64), games.running, 0
    # A simulator without a reset first plays out the episodes that were in progress.
    steps_waited, is_cut = np.zeros(count, np.int64), np.zeros(count, bool)
    while running.any():
        noise = None if noise_key is None else (noise_key, step)
        checked.step(agent.policy.act(checked.observations, noise, envs.next_hidden_states))
        returns += rewards * running[:, None]
        took_part |= valid
        # A vector environment may spend a step on the reset between two lives.
        lengths += running & valid[:, 0] if envs.agents == 1 else running
        games.after_step()
        step += 1
        if limit is not None:
            steps_waited += ~took_part.any(1)
            if step >= limit:
                is_cut |= running & (step - steps_waited == limit)
                running &= ~is_cut
    running |= is_cut
    mean_returns, scores = returns.sum(1) / took_part.sum(1), games.scores()
    for index, totals in scores.items():
        mean_returns[index], lengths[index] = totals
    return _Batch(mean_returns, lengths, running, bool(scores))


class _Games:
    """Follows the first game in each of the first `count` environments."""

    def __init__(self, envs: VecEnv, count: int) -> None:
        self._envs, self._scorekeeper = envs, envs.scorekeeper or Scorekeeper()
        self.running = np.ones(count, bool)
        self._lives_lost = np.zeros(count, np.int64)
        self._scores: dict[int, Totals] = {}

    def after_step(self) -> None:
        ended, scores = self._envs.finished(), self._scorekeeper.take()
        if not any(scores):
            self.running &= ~ended[: len(self.running)]
            return
        for index, score in zip(np.flatnonzero(ended).tolist(), scores, strict=True):
            if index < len(self.running) and self.running[index]:
                self._end_episode(index, score or GAME_OVER)

    def _end_episode(self, index: int, score: Score) -> None:
        self.running[index] = not score.is_game_over
        if score.totals is not None:
            self._scores[index] = score.totals
        self._lives_lost[index] += not score.is_game_over
        if self._lives_lost[index] > _MOST_LIVES:
            raise RunError(
                f"{self._envs.name}: a game has gone on through {_MOST_LIVES:,} resets without"
                ' info["episode"]: pass a max_episode_steps that ends it sooner'
            )

    def scores(self) -> dict[int, Totals]:
        """The recorded totals by environment, with those so far of the games that go on."""
        so_far = {i: self._scorekeeper.so_far(i) for i in np.flatnonzero(self.running).tolist()}
        return self._scores | {i: totals for i, totals in so_far.items() if totals is not None}
