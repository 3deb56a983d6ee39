"""The environment that a run evaluates in, and its periodic evaluations."""

import json
from typing import Any

from fastrl._config.run import RunSettings
from fastrl._config.schedules import Code
from fastrl._envs.factory import EnvFactory
from fastrl._envs.global_generators import GlobalGenerators
from fastrl._envs.gym.atari import is_atari_id
from fastrl._envs.make import choose_env_factory
from fastrl._envs.registry import is_known, is_pettingzoo_id, resolve
from fastrl._training.agent import internals_of
from fastrl._training.callbacks import EVALUATION_METRICS, Callback, Report, Run
from fastrl._training.checkpoint.load import without_module
from fastrl._training.evaluation import SIDE_BY_SIDE, evaluate_on
from fastrl._training.internals import AgentInternals, changes_in_json
from fastrl._utils.errors import FastRLError, log


def eval_factory(agent: AgentInternals, run: RunSettings) -> EnvFactory:
    """Returns the factory of the periodic evaluations. The final one uses its `original`."""
    if run.eval_env is None and not run.eval_env_kwargs:
        return agent.require_env_factory()
    name = "eval_env_kwargs" if run.eval_env is None else "eval_env"
    try:
        with GlobalGenerators(agent.settings.seed, "evaluation").swapped_in():
            factory = _separate_factory(agent, run)
        agent.policy.layout.codec.require_spaces(factory.name, factory.spaces)
    except FastRLError as error:
        raise FastRLError(f"{name} cannot be used: {error}") from None
    return factory


def warn_of_eval_env(run: RunSettings) -> None:
    if (run.eval_env or run.eval_env_kwargs) and not (run.eval_episodes or run.eval_freq):
        log.warning("eval_env has no effect, since eval_episodes is 0 and eval_freq is not set")
    if changes_in_json(run.eval_env_kwargs):
        log.warning(
            "config.toml stores eval_env_kwargs as %s, so give them again to resume the run",
            json.dumps(run.eval_env_kwargs, default=str, skipkeys=True),
        )


def _separate_factory(agent: AgentInternals, run: RunSettings) -> EnvFactory:
    s, training = agent.settings, agent.require_env_factory()
    if run.eval_env is None:
        changes = {"env_kwargs": s.env_kwargs | run.eval_env_kwargs, "env_workers": 0}
        if training.backend == "native":  # It may not take the new arguments.
            changes["env_backend"] = "auto"
        return choose_env_factory(training.id or agent.env_source, vars(s) | changes)

    settings: dict[str, Any] = {"env_kwargs": run.eval_env_kwargs, "strict": s.strict}
    if not isinstance(run.eval_env, Code):
        env: Any = _registered_id(run.eval_env, agent)
        if training.backend in ("gymnasium", "envpool") and not is_pettingzoo_id(env):
            settings["env_backend"] = training.backend
    elif (env := run.eval_env.function) is None:
        raise FastRLError(
            "it was a Python object, which no file can hold: pass it to fastrl.train again, or give"
            " an id, or none"
        )
    if isinstance(env, str) or env is agent.env_source:
        settings["env_wrapper"] = s.env_wrapper
        settings["atari_preprocessing"] = s.atari_preprocessing and is_atari_id(env)
        return choose_env_factory(env, settings)
    factory = choose_env_factory(env, settings)
    factory.warn_if_unwrapped(s.env_wrapper)
    return factory


def _registered_id(env_id: str, agent: AgentInternals) -> str:
    """It imports nothing, since the id may come from a file. The caller that trusts it has."""
    plain = without_module(env_id)
    if plain != env_id and not is_known(plain):
        raise FastRLError(f"{env_id} is not registered: import its module, or give eval_env again")
    backend = agent.require_env_factory().backend
    resolved: str = resolve(plain, {"strict": agent.settings.strict, "env_backend": backend})
    return resolved


class PeriodicEvaluation(Callback):
    """It runs often, so it uses the training backend. It always plays the same episodes."""

    def __init__(self, env_factory: EnvFactory, period: int, episodes: int, timesteps: int) -> None:
        self._env_factory = env_factory
        self._period, self._episodes, self._timesteps = period, episodes, timesteps

    def on_update_end(self, run: Run, report: Report) -> None:
        earlier, self._timesteps = self._timesteps, report["timesteps"]
        if self._timesteps // self._period == earlier // self._period:
            return
        agent, env_factory = internals_of(run.agent), self._env_factory
        is_compiled = env_factory.backend in ("native", "numba")
        side_by_side = self._episodes if is_compiled else SIDE_BY_SIDE
        comm, seed = agent.backend.comm, agent.settings.seed
        result = evaluate_on(comm, agent, env_factory, self._episodes, side_by_side, seed)
        values = (result.mean, result.std, result.lengths.mean())
        report.update(zip(EVALUATION_METRICS, map(float, values), strict=True))
