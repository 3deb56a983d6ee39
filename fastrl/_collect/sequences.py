"""A rollout as sequences, for recurrent networks."""

from dataclasses import replace

import torch

from fastrl._rollout import Rollout


def in_sequences(rollout: Rollout, link: int, length: int) -> Rollout:
    """Its rows by environment and then by step, with the column `link` set.

    A sequence ends with its episode, and at every `length` steps of the rollout.
    """
    buffer, rows = rollout.buffer, rollout.rows
    links = buffer["observations"][:, :, link]
    links[1:] = ~(buffer["terminated"] | buffer["truncated"])[:-1]
    links[::length] = 0
    places = rows % buffer.n_envs * buffer.n_steps + rows // buffer.n_envs
    return replace(rollout, rows=rows[torch.argsort(places)])
