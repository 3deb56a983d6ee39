"""Observation groups: the top-level keys of a `Dict` observation, some of them the critic's."""

from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._envs.spaces.trees import Space, branches

# The first name is MuJoCo Playground's, and the second is that of Isaac Lab, mjlab and rsl_rl.
_OF_THE_CRITIC = ("privileged_state", "critic")
_OF_RL_GAMES = {"obs", "states"}


def critic_groups(space: Space) -> list[str]:
    """The groups whose names say that only the critic may read them."""
    keys = set(branches(space) or ())
    if keys == _OF_RL_GAMES:
        return ["states"]
    return [name for name in _OF_THE_CRITIC if name in keys]


def privileged_key(space: Space, state_key: str) -> str:
    """The key that a central critic reads. A critic's group replaces the default `state_key`.

    Beside `privileged_state`, or alone with `critic`, a key `state` is the actor's observation.
    """
    keys, groups = set(branches(space) or ()), critic_groups(space)
    if state_key != TaskSpec.state_key or not groups or len(keys) == 1:
        return state_key
    if state_key in keys and len(keys) > 2 and groups == ["critic"]:
        return state_key
    return groups[0]
