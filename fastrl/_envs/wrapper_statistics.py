"""The running statistics inside a user's wrappers, such as Gymnasium's `NormalizeObservation`.

The policy depends on them as it does on its weights, but they belong to the environment instances
that trained it. Evaluation makes other instances, so it borrows the statistics.
"""

import copy
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorRewardWrapper

from fastrl._envs.gym.scorekeepers import wrappers_of
from fastrl._envs.spaces import Array
from fastrl._utils.errors import log

_UPDATES = "update_running_mean"
_NORMALISER_CLASS = re.compile("normali[sz]|standardi[sz]|running", re.IGNORECASE)
_NORMALISER_ATTRIBUTE = re.compile(r"(^|_)(mean|mu|rms|scaler|normali[sz]er)($|_)")
_CHANGES_REWARDS = re.compile("(clip|normali[sz]e)_?reward", re.IGNORECASE)
# Looking at a new environment takes a reset or a step, which its wrappers count too.
_SAMPLES_BEFORE_TRAINING = 4
_ADVICE = "use the settings normalize_obs and normalize_reward in place of such wrappers"


class Moments(NamedTuple):
    """The attributes of a `RunningMeanStd`, as Gymnasium and most other libraries name them."""

    mean: Array
    var: Array
    samples: float

    def merged(self, other: "Moments") -> "Moments":
        total = self.samples + other.samples
        share, distance = other.samples / total if total else 0.0, other.mean - self.mean
        var = (1 - share) * self.var + share * other.var + share * (1 - share) * distance**2
        return Moments(self.mean + share * distance, var, total)


class Place(NamedTuple):
    """Where in a stack of wrappers some statistics are."""

    wrapper: str
    number: int
    """It tells wrappers of one class apart."""
    attribute: str | None
    """The attribute that holds the moments. It is None for a wrapper with a scheme of its own."""
    is_of_rewards: bool


Statistics = dict[Place, Any]
"""The `Moments` at each place. For an unknown scheme, it lists each instance's numbers."""


def _has_moments(value: Any) -> bool:
    fields = getattr(value, "__dict__", {})
    numeric = np.ndarray | np.number | float | int
    return all(isinstance(fields.get(name), numeric) for name in ("mean", "var", "count"))


def _seems_to_normalise(wrapper: Any) -> bool:
    if type(wrapper).__module__.startswith("gymnasium."):
        return False
    has_the_name = _NORMALISER_CLASS.search(type(wrapper).__name__) is not None
    return has_the_name or any(_NORMALISER_ATTRIBUTE.search(name) for name in vars(wrapper))


def _numbers_of(holder: Any, depth: int = 1) -> list[float]:
    """The floats in an object's attributes, and in those of the objects that it holds."""
    numbers: list[float] = []
    for value in getattr(holder, "__dict__", {}).values():
        if isinstance(value, float | np.ndarray | np.floating):
            numbers += np.ravel(value).tolist()
        elif hasattr(value, "is_cuda"):
            numbers += value.flatten().tolist()
        elif depth and not hasattr(value, "unwrapped"):
            numbers += _numbers_of(value, depth - 1)
    return numbers


def _stacks(env: Any) -> list[list[Any]]:
    """The wrappers around an environment, and those around each instance of a `SyncVectorEnv`."""
    inner = getattr(env, "unwrapped", None)
    instances = inner.envs if isinstance(inner, SyncVectorEnv) else []
    return [wrappers_of(one) for one in (env, *instances)]


def _places_in(wrappers: Sequence[Any]) -> Iterator[tuple[Place, Any]]:
    """Yields each place with its wrapper. Statistics that the user has frozen are theirs."""
    seen: Counter[str] = Counter()
    for wrapper in wrappers:
        name = type(wrapper).__name__
        seen[name] += 1
        if not getattr(wrapper, _UPDATES, True):
            continue
        is_of_rewards = "reward" in name.lower() or isinstance(
            wrapper, gymnasium.RewardWrapper | VectorRewardWrapper
        )
        attributes = [key for key, value in vars(wrapper).items() if _has_moments(value)]
        for attribute in attributes:
            yield Place(name, seen[name], attribute, is_of_rewards), wrapper
        if not attributes and _seems_to_normalise(wrapper):
            yield Place(name, seen[name], None, is_of_rewards), wrapper


def _places(envs: Sequence[Any]) -> list[tuple[Place, Any]]:
    return [entry for env in envs for stack in _stacks(env) for entry in _places_in(stack)]


def _read(place: Place, wrapper: Any) -> Any:
    if place.attribute is None:
        return [_numbers_of(wrapper)]
    held = getattr(wrapper, place.attribute)
    return Moments(np.array(held.mean, float), np.array(held.var, float), float(np.max(held.count)))


def pooled(parts: Sequence[Statistics]) -> Statistics:
    statistics: Statistics = {}
    for part in parts:
        for place, value in part.items():
            if place not in statistics:
                statistics[place] = value
            elif place.attribute is None:
                statistics[place] = statistics[place] + value
            else:
                statistics[place] = statistics[place].merged(value)
    return statistics


def statistics_of(envs: Sequence[Any]) -> Statistics:
    """The statistics of the instances' wrappers, as if one instance had seen all their steps."""
    return pooled([{place: _read(place, w)} for place, w in _places(envs)])


def _names(places: Sequence[Place]) -> str:
    return " and ".join(dict.fromkeys(place.wrapper for place in places))


def warn_that_files_lack(name: str, statistics: Statistics) -> None:
    if places := [place for place in statistics if place.attribute is not None]:
        log.warning(
            f"{name} keeps running statistics in {_names(places)}. evaluate() borrows them, but"
            f" a saved or exported agent does not have them: {_ADVICE}"
        )


def _lend(moments: Moments, wrapper: Any, attribute: str, stack: ExitStack) -> None:
    own = getattr(wrapper, attribute)
    borrowed = copy.copy(own)
    borrowed.mean = moments.mean.astype(np.asarray(own.mean).dtype)
    borrowed.var = moments.var.astype(np.asarray(own.var).dtype)
    borrowed.count = moments.samples
    stack.callback(setattr, wrapper, attribute, own)
    setattr(wrapper, attribute, borrowed)
    if hasattr(wrapper, _UPDATES):
        stack.callback(setattr, wrapper, _UPDATES, True)
        setattr(wrapper, _UPDATES, False)


@contextmanager
def borrowing(name: str, envs: Sequence[Any], trained: Statistics) -> Iterator[None]:
    """Gives the wrappers of `envs` the `trained` statistics, frozen, and then their own again.

    It warns of the observations' statistics that it cannot give them.
    """
    lacking, unknown = [], []
    with ExitStack() as stack:
        for place, wrapper in _places(envs):
            own = _read(place, wrapper)
            theirs = trained.get(place, own)
            if place.attribute is None:
                if own[0] not in theirs:
                    lacking.append(place)
                elif place not in trained:
                    unknown.append((place, wrapper, own))
            elif theirs.samples > _SAMPLES_BEFORE_TRAINING and theirs.mean.shape == own.mean.shape:
                _lend(theirs, wrapper, place.attribute, stack)
            else:
                lacking.append(place)
        yield
    # Numbers that have not moved are constants, and so are the same as in training.
    lacking += [place for place, wrapper, before in unknown if _read(place, wrapper) != before]
    if places := [place for place in lacking if not place.is_of_rewards]:
        log.warning(
            f"{name} was evaluated without the statistics that {_names(places)} gathered in"
            f" training, so the agent saw other observations than it learnt from: {_ADVICE}"
        )


def warn_of_changed_rewards(name: str, envs: Sequence[Any]) -> None:
    """This is for an evaluation in which no environment gave a score."""
    classes = [type(w).__name__ for env in envs for stack in _stacks(env) for w in stack]
    if changers := dict.fromkeys(filter(_CHANGES_REWARDS.search, classes)):
        log.warning(
            f"the evaluated returns of {name} are those that {' and '.join(changers)} passed on:"
            " for the environment's own, wrap it in RecordEpisodeStatistics first"
        )
