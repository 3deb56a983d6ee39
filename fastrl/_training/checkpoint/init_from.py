"""What a new run takes from `init_from`: the settings, the weights and the normalisers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastrl._config.fields import plain_settings
from fastrl._config.registry import ALGORITHM_SETTINGS
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._training.checkpoint.format import cpu_copies
from fastrl._training.checkpoint.load import (
    Sb3Source,
    VecNormalizePath,
    is_sb3_model,
    read_saved,
    read_statistics,
    reading,
    recorded_spaces,
)
from fastrl._training.checkpoint.sb3 import convert
from fastrl._training.checkpoint.sb3.model import read_model
from fastrl._training.checkpoint.sb3.networks import Networks
from fastrl._training.checkpoint.state import TRAINING_PREFIXES
from fastrl._training.internals import AgentInternals
from fastrl._training.runs.run_dir import find_checkpoint
from fastrl._utils.errors import FastRLError, log

_AUXILIARY = "aux_critic."
_SHAPE_AN_SB3_AGENT = ("env_kwargs", "env_wrapper", "atari_preprocessing", "activation")


def record_to_start_from(
    file: Path, env: str | None, settings: Mapping[str, Any], vec_normalize: VecNormalizePath
) -> dict[str, Any]:
    """The record from which a new run inherits. `env` and `settings` are that run's."""
    if is_sb3_model(file):
        # What the agent makes of the model's inputs depends on the environment.
        needed = {name: settings[name] for name in _SHAPE_AN_SB3_AGENT if name in settings}
        source = Sb3Source(file, env, CustomModules(), needed, vec_normalize)
        algo = source.networks.model.algo
        with reading(file):
            stored = plain_settings(ALGORITHM_SETTINGS[algo](**source.values))
        return {"algo": algo, "env": env, "traits": {}, "own_modules": [], "settings": stored}
    record, statistics = read_saved(file).record, read_statistics(file, vec_normalize)
    with reading(file):
        return record | {
            "settings": record["settings"] | (statistics.settings if statistics else {})
        }


def load_weights(
    agent: AgentInternals, source: Path, vec_normalize: VecNormalizePath = None
) -> None:
    """Gives a new agent the weights and normalisers of a checkpoint, and none of its training."""
    file = find_checkpoint(source)
    statistics = read_statistics(file, vec_normalize)
    if is_sb3_model(file):
        model = read_model(file)
        with reading(file):
            convert.give_weights(Networks(model), agent, statistics)
        return
    record, tensors = read_saved(file)
    own = cpu_copies(agent.policy.state_dict().shared)
    with reading(file):
        observations, actions = recorded_spaces(record)
        own_observations, own_actions = agent.spaces
        # Bounds may differ: a stronger motor is a fair thing to fine-tune for.
        alike = type(actions) is type(own_actions) and actions.shape == own_actions.shape
        if not (alike and agent.policy.layout.codec.observations.accepts(observations)):
            raise FastRLError(
                f"its spaces are {observations} and {actions}, but the environment's are"
                f" {own_observations} and {own_actions}"
            )
        theirs, codec = TaskSpec.from_json(record.get("traits", {})), agent.policy.layout.codec
        own_key = codec.task_spec.state_key
        is_another_key = theirs.state_space is not None and theirs.state_key != own_key
        if codec.has_state_key and is_another_key:
            raise FastRLError(
                f"its critic's privileged state is {theirs.state_key}, but this agent's is"
                f" {own_key}, so their actors read different observations"
            )
        stored = {n: t for n, t in tensors.items() if not n.startswith(TRAINING_PREFIXES)}
        stored |= statistics.tensors_for(agent, observations) if statistics else {}
        # The actions do not depend on these normalisers, so only one of the runs may have them.
        for scaler in ("reward_normalizer.", "value_normalizer."):
            if (f"{scaler}mean" in own) != (f"{scaler}mean" in stored):
                log.warning(
                    "%s is on in only one of the runs, so the critic must adapt", scaler[:-1]
                )
                stored = {n: t for n, t in stored.items() if not n.startswith(scaler)}
                stored |= {n: t for n, t in own.items() if n.startswith(scaler)}
        # Only training reads the auxiliary value head, so only one of the runs may have it.
        stored = {n: t for n, t in stored.items() if n in own or not n.startswith(_AUXILIARY)}
        stored = {n: t for n, t in own.items() if n.startswith(_AUXILIARY)} | stored
        agent.load_weights(stored)
