"""What a saved model has for training besides its weights: targets, optimisers and counters."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from fastrl._config.fields import NATURAL
from fastrl._training.checkpoint.sb3.model import SavedModel, is_plain_tensor
from fastrl._training.checkpoint.sb3.networks import Networks
from fastrl._training.checkpoint.sb3.weights import Conversion, Tensors, is_target
from fastrl._training.internals import AgentInternals
from fastrl._utils.errors import FastRLError

# The groups are the critic's prefix, the part of the algorithm, and the name of the weights.
_LIKE_WEIGHTS = re.compile(r"algorithm\.(twin\d+\.|)(target|\w*optimizer\.(?:mean|square))\.(.+)")
_STEPS = re.compile(r"algorithm\.(?:twin\d+\.)?(critic_|)optimizer\.steps")
_BATCH_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def _parameter_names(networks: Networks, optimizer: str) -> list[str]:
    """An optimiser's state numbers its parameters, in the order in which the policy lists them."""
    owner, kwargs = optimizer.partition(".")[0], networks.model.policy_kwargs
    left_out = ["pi_features_extractor."]
    if networks.shares_extractor:
        left_out.append("vf_features_extractor.")
    if kwargs.get("share_features_extractor"):
        left_out.append("critic.features_extractor.")
    return [
        name
        for name in networks.model.weights
        if (owner == "policy" or name.startswith(f"{owner}."))
        and not (is_target(name) or name.startswith(tuple(left_out)))
        and not name.endswith(_BATCH_NORM_BUFFERS)
    ]


def _optimizer_states(networks: Networks) -> dict[str, Mapping[str, Any]] | None:
    """The optimisers' state for each of the weights, or None if the two cannot be matched."""
    states, model = {}, networks.model
    for optimizer in ("policy.optimizer", "actor.optimizer", "critic.optimizer"):
        if optimizer not in model.optimizers:
            continue
        saved, names = model.optimizers[optimizer], _parameter_names(networks, optimizer)
        for index, state in saved["state"].items():
            if index >= len(names):
                return None
            moments = (value for key, value in state.items() if key != "step")
            shape = model.weights[names[index]].shape
            if not all(is_plain_tensor(moment) and moment.shape == shape for moment in moments):
                return None
            states[names[index]] = state
    return states


def _optimizers(networks: Networks, agent: AgentInternals) -> tuple[dict[str, Tensors], list[int]]:
    """The moments under fastrl's names, and how many steps the actor and the critic have taken.

    There are none unless the model's optimiser is of the same kind as the agent's.
    """
    states, weights = _optimizer_states(networks) or {}, networks.model.weights
    keys = {"mean": "exp_avg", "square": "exp_avg_sq"}
    if agent.settings.rms_prop_epsilon is not None:
        keys = {"square": "square_avg"}
    if not states or not all(keys["square"] in state for state in states.values()):
        return {}, [0, 0]
    moments = {}
    for ours, theirs in keys.items():
        zeros = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        found = zeros | {name: state[theirs] for name, state in states.items()}
        moments[ours] = Conversion(networks, agent, found).result
    heads = (stream.layers[-1] for stream in (networks.actor, *networks.critics[:1]))
    return moments, [int(states.get(f"{head}.weight", {}).get("step", 0)) for head in heads]


def _temperature(model: SavedModel) -> Tensors:
    found = {}
    if is_plain_tensor(log_alpha := model.variables.get("log_ent_coef")):
        found["log"] = log_alpha.detach().float()
    state = model.optimizers.get("ent_coef_optimizer", {}).get("state", {}).get(0)
    if found and state:
        found |= {"mean": state["exp_avg"], "square": state["exp_avg_sq"]}
        found["steps"] = torch.tensor(int(state["step"]))
    return {f"algorithm.temperature.{name}": tensor for name, tensor in found.items()}


def restore_training(networks: Networks, agent: AgentInternals, *, with_moments: bool) -> None:
    """The agent must have the model's weights already."""
    model, (counters, tensors) = networks.model, agent.state_copy()
    trailing = {n.replace("_target.", ".", 1): t for n, t in model.weights.items() if is_target(n)}
    parts, steps = _optimizers(networks, agent) if with_moments else ({}, [0, 0])
    if trailing:
        parts["target"] = Conversion(networks, agent, model.weights | trailing).result
    for name in tensors:
        if match := _LIKE_WEIGHTS.fullmatch(name):
            part = parts.get(match[2].rpartition(".")[2], {})
            tensors[name] = part.get(match[1] + match[3], tensors[name])
        elif match := _STEPS.fullmatch(name):
            tensors[name] = torch.tensor(steps[-1] if match[1] else steps[0])
    others = _temperature(model)
    if (epsilon := model.value("exploration_rate")) is not None:
        if not 0 <= epsilon <= 1:
            raise FastRLError(f"its exploration_rate is {epsilon}, which is no probability")
        others["algorithm.exploration_rate"] = torch.tensor(epsilon, dtype=torch.float64)
    counters["timesteps"] = NATURAL.parse("num_timesteps", model.value("num_timesteps") or 0)
    counters["vector_steps"] = counters["timesteps"] // agent.settings.n_envs
    agent.load_state(counters, tensors | others)
