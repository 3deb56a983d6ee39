"""The features of a task beyond its two spaces. They are fixed when the agent is built."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastrl._config.fields import BOOLEAN, COUNT
from fastrl._envs.spaces.serialization import space_from_json, space_to_json
from fastrl._envs.spaces.trees import Space


@dataclass(frozen=True)
class TaskSpec:
    masks: bool = False
    state_space: Space | None = None
    """The space of the privileged state, if a central critic reads one."""
    state_key: str = "state"
    rewards: int = 1
    """The number of components of a reward."""
    agents: int = 1
    """How many of each environment's agents the policy controls."""
    self_play: bool = False
    images: bool = False
    """Whether image observations are stored as bytes, which no normaliser changes."""
    cnn: bool = False
    observes_mask: bool = False
    """Whether a mask within the observation is also an input, as it is in Stable-Baselines3."""

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape of one sample's value: a scalar, unless the reward is a vector."""
        return (self.rewards,) if self.rewards > 1 else ()

    def to_json(self) -> dict[str, Any]:
        space = None if self.state_space is None else space_to_json(self.state_space)
        return vars(self) | {"state_space": space}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "TaskSpec":
        """A feature that the record does not mention is turned off."""
        flags = ("masks", "self_play", "images", "cnn", "observes_mask")
        values = {name: BOOLEAN.parse(name, record.get(name, False)) for name in flags}
        values |= {name: COUNT.parse(name, record.get(name, 1)) for name in ("rewards", "agents")}
        space = record.get("state_space")
        key = str(record.get("state_key", cls.state_key))
        return cls(state_space=space and space_from_json(space), state_key=key, **values)
