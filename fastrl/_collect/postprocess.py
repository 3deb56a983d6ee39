"""Fills the parts of a rollout's inputs that are known only after it has been collected."""

from dataclasses import replace

import torch
from torch import Tensor

from fastrl._buffers.rollout import Rollout
from fastrl._models.policy import Policy


def in_sequences(rollout: Rollout, continues_sequence: int, length: int) -> Rollout:
    """Its rows by environment and then by step, with the column `continues_sequence` set.

    A sequence ends with its episode, and at every `length` steps of the rollout.
    """
    buffer, rows = rollout.buffer, rollout.indices
    sequence_mask = buffer["observations"][:, :, continues_sequence]
    sequence_mask[1:] = ~(buffer["terminated"] | buffer["truncated"])[:-1]
    sequence_mask[::length] = 0
    places = rows % buffer.n_envs * buffer.n_steps + rows // buffer.n_envs
    return replace(rollout, indices=rows[torch.argsort(places)])


def _write(policy: Policy, rows: Tensor, actions: Tensor, present: Tensor) -> None:
    """Whole games' rows. Each gets a place for every seat, and its own stays zero."""
    agents, size = policy.task_spec.agents, policy.actions.size
    joint = (policy.distribution.as_inputs(actions) * present[:, None]).view(-1, 1, agents, size)
    others = joint * (1 - torch.eye(agents, device=rows.device))[:, :, None]
    rows[:, policy.layout.other_actions] = others.view(-1, agents * size)


def _imagine(policy: Policy, rows: Tensor, present: Tensor, noise: tuple[int, int]) -> None:
    outputs = policy.actor.forward(rows.cpu(), policy.distribution.heads)
    _write(policy, rows, policy.distribution.sample(outputs, *noise).to(rows.device), present)


def fill_other_actions(policy: Policy, rollout: Rollout, key: int, step: int) -> None:
    """Nobody has acted on the observations that a rollout bootstraps from. There the actions are
    drawn from the policy, so that the expected value is the state's.
    """
    buffer, last, cut = rollout.buffer, rollout.last_observations, rollout.truncated_indices
    table, agents = buffer["observations"].flatten(0, 1), policy.task_spec.agents
    _write(policy, table, buffer["actions"].flatten(0, 1), buffer["valid"].view(-1))
    _imagine(policy, last, last[:, policy.layout.agent_index].any(1), (key, 2 * step))
    if not len(cut):
        return
    # For each agent that was cut, what that step produced for all of its game.
    mates = (cut[:, None] // agents * agents + torch.arange(agents, device=cut.device)).view(-1)
    later = mates + buffer.n_envs
    is_stored = (later < len(table))[:, None]
    rows = table[later.clamp(max=len(table) - 1)].where(is_stored, last[mates % buffer.n_envs])
    ordered, order = cut.sort()
    places = torch.searchsorted(ordered, mates).clamp(max=len(cut) - 1)
    is_cut = ordered[places] == mates
    rows = rollout.final_observations[order[places]].where(is_cut[:, None], rows)
    _imagine(policy, rows, is_cut | ~buffer["terminated"].view(-1)[mates], (key, 2 * step + 1))
    own = torch.arange(len(cut), device=cut.device) * agents + cut % agents
    rollout.final_observations.copy_(rows[own])
