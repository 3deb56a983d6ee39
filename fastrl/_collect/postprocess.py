"""Fills the parts of a rollout's input vectors that are known only after it has been collected."""

from dataclasses import replace

import torch
from torch import Tensor

from fastrl._buffers.rollout import Rollout
from fastrl._models.policy import Policy


def in_sequences(rollout: Rollout, continues_sequence: int, length: int) -> Rollout:
    """Orders a rollout's samples by environment and then by step, for a recurrent network.

    It sets each input vector's column `continues_sequence`. A sequence ends with its episode, and
    after every `length` steps of the rollout.
    """
    buffer, rows = rollout.buffer, rollout.indices
    sequence_mask = buffer["observations"][:, :, continues_sequence]
    sequence_mask[1:] = ~(buffer["terminated"] | buffer["truncated"])[:-1]
    sequence_mask[::length] = 0
    places = rows % buffer.n_envs * buffer.n_steps + rows // buffer.n_envs
    return replace(rollout, indices=rows[torch.argsort(places)])


def _write_other_actions(policy: Policy, rows: Tensor, actions: Tensor, present: Tensor) -> None:
    """Writes the other agents' actions into the input vectors of whole multi-agent environments.

    Each vector has a place for every agent's action, and the place of its own agent stays zero.
    """
    agents, size = policy.task_spec.agents, policy.actions.size
    joint = (policy.distribution.as_inputs(actions) * present[:, None]).view(-1, 1, agents, size)
    others = joint * (1 - torch.eye(agents, device=rows.device))[:, :, None]
    rows[:, policy.layout.other_actions] = others.view(-1, agents * size)


def _sample_other_actions(
    policy: Policy, rows: Tensor, present: Tensor, noise: tuple[int, int]
) -> None:
    outputs = policy.actor.forward(rows.cpu(), policy.distribution.heads)
    _write_other_actions(
        policy, rows, policy.distribution.sample(outputs, *noise).to(rows.device), present
    )


def fill_other_actions(policy: Policy, rollout: Rollout, key: int, step: int) -> None:
    """Gives a central critic the other agents' actions.

    No agent has acted yet on the observations that a rollout bootstraps from. There the actions are
    sampled from the policy, so that the critic's expected output is the value of the state.
    """
    buffer, last, truncated = rollout.buffer, rollout.last_observations, rollout.truncated_indices
    stored, agents = buffer["observations"].flatten(0, 1), policy.task_spec.agents
    _write_other_actions(policy, stored, buffer["actions"].flatten(0, 1), buffer["valid"].view(-1))
    _sample_other_actions(policy, last, last[:, policy.layout.agent_index].any(1), (key, 2 * step))
    if not len(truncated):
        return
    # For each truncated agent, find what that step produced for all agents of its environment.
    same_env = (
        truncated[:, None] // agents * agents + torch.arange(agents, device=truncated.device)
    ).view(-1)
    later = same_env + buffer.n_envs
    is_stored = (later < len(stored))[:, None]
    rows = stored[later.clamp(max=len(stored) - 1)].where(is_stored, last[same_env % buffer.n_envs])
    ordered, order = truncated.sort()
    places = torch.searchsorted(ordered, same_env).clamp(max=len(truncated) - 1)
    is_truncated = ordered[places] == same_env
    rows = rollout.final_observations[order[places]].where(is_truncated[:, None], rows)
    _sample_other_actions(
        policy, rows, is_truncated | ~buffer["terminated"].view(-1)[same_env], (key, 2 * step + 1)
    )
    own = torch.arange(len(truncated), device=truncated.device) * agents + truncated % agents
    rollout.final_observations.copy_(rows[own])
