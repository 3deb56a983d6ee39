"""Encodes everything that an environment gives one agent at one step as a flat vector."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from fastrl._envs.spaces.actions import ActionCodec
from fastrl._envs.spaces.masks import MASK_KEY, MaskCodec
from fastrl._envs.spaces.observations import ObservationCodec
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._envs.spaces.trees import Array, Space, branches
from fastrl._utils.errors import FastRLError


def consecutive(first: int, *sizes: int) -> list[slice]:
    ends = np.cumsum([first, *sizes]).tolist()
    return list(map(slice, ends[:-1], ends[1:]))


def width(columns: slice) -> int:
    return int(columns.stop - columns.start)


def is_unbounded(space: Space) -> bool:
    """Whether it is a `Box` of floats that has no bound at all."""
    if not isinstance(space, Box) or space.low.dtype.kind != "f":
        return False
    return not (space.bounded_below.any() or space.bounded_above.any())


class StepCodec:
    """An encoded step is the observation, followed by whatever the task spec asks for: the
    privileged `state`, the one-hot `agent_index`, the action `mask`, and the latest `rewards`.

    Only training sets `reads_state`. Without it, the state and the agent index stay zero.
    """

    def __init__(
        self,
        spaces: tuple[Space, Space],
        task_spec: TaskSpec | None = None,
        *,
        reads_state: bool = True,
    ) -> None:
        self.spaces, self.task_spec = spaces, (task_spec := task_spec or TaskSpec())
        keys = branches(spaces[0]) or {}
        self.has_state_key = task_spec.state_space is not None and task_spec.state_key in keys
        has_mask_key = task_spec.masks and MASK_KEY in keys
        hidden = [task_spec.state_key] if self.has_state_key else []
        is_mask_an_input = task_spec.observes_mask or len(keys) <= len(hidden) + 1
        if has_mask_key and not is_mask_an_input:  # It is one if nothing else would be observed.
            hidden.append(MASK_KEY)
        self.observations = ObservationCodec(spaces[0], hidden, images=task_spec.images)
        self.masks = MaskCodec(ActionCodec(spaces[1]))
        self.mask_key = self.states = None
        if has_mask_key:
            self.mask_key = ObservationCodec(keys[MASK_KEY], path=(MASK_KEY,))
            if self.mask_key.size != self.masks.size:
                raise self.masks.wrong_length(self.mask_key.size, f"the observation's {MASK_KEY}")
        if task_spec.state_space is not None:
            self.states = ObservationCodec(task_spec.state_space, root="privileged state")
        self.is_for_training = reads_state
        self.reads_state = reads_state and self.states is not None
        self.state, self.agent_index, self.mask, self.rewards = consecutive(
            self.observations.size,
            self.states.size if self.states else 0,
            task_spec.agents if self.states and task_spec.agents > 1 else 0,
            self.masks.size if task_spec.masks else 0,
            task_spec.rewards if task_spec.rewards > 1 else 0,
        )
        self.size: int = self.rewards.stop

    def without_privileged_state(self) -> "StepCodec":
        return StepCodec(self.spaces, self.task_spec, reads_state=False)

    def encode(self, observations: Any, privileged: Any = None) -> tuple[Array, bool]:
        """Encodes the user's observation or batch, and returns whether it was a batch.

        Without a mask every action is allowed. Without a privileged state, its columns are NaN.
        """
        encoded, batched = self.observations.encode(observations)
        if self.size == self.observations.size:
            return encoded, batched
        rows = np.zeros((len(encoded), self.size), np.float32)
        rows[:, : encoded.shape[1]], rows[:, self.state], rows[:, self.mask] = encoded, np.nan, 1
        given = observations if isinstance(observations, Mapping) else {}
        if privileged is None and self.has_state_key:
            privileged = given.get(self.task_spec.state_key)
        for codec, value, columns, name in (
            (self.states, privileged, self.state, "privileged states"),
            (self.mask_key, given if MASK_KEY in given else None, self.mask, "action masks"),
        ):
            if codec is not None and value is not None:
                if len(part := codec.encode(value)[0]) != len(rows):
                    raise FastRLError(f"there are {len(rows)} observations and {len(part)} {name}")
                rows[:, columns] = part
        return rows, batched

    def require_spaces(self, env_name: str, found: tuple[Space, Space]) -> None:
        """Refuses an environment whose spaces do not fit."""
        actions = self.spaces[1]
        # An environment without bounds takes any agent's actions, and so a bounded agent's too.
        is_within = isinstance(actions, Box) and is_unbounded(found[1])
        actions_fit = actions == found[1] or (is_within and actions.shape == found[1].shape)
        for kind, fits, expected, other in (
            ("observation", self.observations.accepts(found[0]), self.spaces[0], found[0]),
            ("action", actions_fit, actions, found[1]),
        ):
            if not fits:
                raise FastRLError(
                    f"{env_name} has the {kind} space {other}, but the agent's is {expected}"
                )
