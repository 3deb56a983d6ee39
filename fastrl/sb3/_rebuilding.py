"""Gives an agent another environment, or settings that are fixed when an agent is made."""

from collections.abc import Mapping
from typing import Any

from fastrl._config.changes import python_values
from fastrl._config.registry import parse_for
from fastrl._envs.factory import EnvFactory
from fastrl._models.modules.init import placeholder_weights
from fastrl._training.agent import Agent, internals_of, spec_of
from fastrl._training.internals import AgentInternals

_NORMALIZERS = ("obs_normalizer.", "reward_normalizer.")


def rebuild(
    agent: Agent, env_factory: EnvFactory, changes: Mapping[str, Any], *, keeps_replay: bool = True
) -> None:
    """The agent keeps its weights, optimisers and counters. Its episodes begin anew."""
    old = internals_of(agent)
    counters, tensors = old.state_copy()
    values = parse_for(old.algo, python_values(old.settings) | dict(changes))
    with placeholder_weights():
        new = AgentInternals(
            spec_of(type(agent)),
            old.spaces,
            old.policy.task_spec,
            old.custom_modules,
            values,
            env_factory,
        )
    new.env_source = old.env_source if env_factory is old.env_factory else env_factory
    fresh = {n: t for n, t in new.state_copy()[1].items() if n.startswith(_NORMALIZERS)}
    kept = {n: t for n, t in tensors.items() if n in fresh or not n.startswith(_NORMALIZERS)}
    if keeps_replay:
        kept |= {name: t.whole() for name, t in old.replay_tensors(wanted=True).items()}
    # Without a count of steps, it expects no replay buffer, and does not warn if there is none.
    new.load_state(counters | {"timesteps": 0}, fresh | kept, episodes=False)
    new.trainer.counters.timesteps = counters["timesteps"]
    agent.close()
    agent._internals = new


def open_envs(internals: AgentInternals) -> None:
    """Makes the collector. Scripts expect new episodes after `load`, so there is no warning."""
    trainer = internals.trainer
    timesteps, trainer.counters.timesteps = trainer.counters.timesteps, 0
    try:
        with internals.backend.on_device():
            trainer.open(internals.require_env_factory())
        trainer.broadcast_from_root()
        trainer.state.before_update()
    finally:
        trainer.counters.timesteps = timesteps
