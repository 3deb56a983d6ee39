"""Lists the native environments, and finds the one that matches an id and its arguments."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from fastrl._config.fields import BOOLEAN, COUNT, FINITE
from fastrl._envs.spaces import Space
from fastrl._utils.errors import FastRLError
from fastrl._utils.extension import core

NATIVE_ENTRY_POINT = "fastrl._envs.native.gym_api:NativeEnv"
_LANDER = "gymnasium.envs.box2d.lunar_lander:LunarLander"
_CLASSIC = "gymnasium.envs.classic_control."
# The ids whose native version is tested against Gymnasium's, with the class that it must equal.
GYMNASIUM_EQUIVALENTS = {
    "CartPole-v0": _CLASSIC + "cartpole:CartPoleEnv",
    "CartPole-v1": _CLASSIC + "cartpole:CartPoleEnv",
    "Pendulum-v1": _CLASSIC + "pendulum:PendulumEnv",
    "Acrobot-v1": _CLASSIC + "acrobot:AcrobotEnv",
    "MountainCar-v0": _CLASSIC + "mountain_car:MountainCarEnv",
    "MountainCarContinuous-v0": _CLASSIC + "continuous_mountain_car:Continuous_MountainCarEnv",
    "LunarLander-v3": _LANDER,
    "LunarLanderContinuous-v3": _LANDER,
}


class NoNativeVersion(FastRLError):
    """No native environment matches the id and its arguments, though Gymnasium may have one."""


class Parameter(NamedTuple):
    name: str
    default: float
    use: str
    low: float
    high: float

    def parse(self, value: Any) -> float:
        # Gymnasium evaluates with the same value, and would take "false" for true.
        if isinstance(value, str):
            wanted = "true or false" if self.use == "switch" else "a number"
            raise FastRLError(f"{self.name} must be {wanted}, not the text {value!r}")
        if self.use == "switch":
            return float(BOOLEAN.parse(self.name, value))
        real: float = FINITE.parse(self.name, value)
        if not self.low < real < self.high:
            bounds = f"above {self.low:g}"
            if math.isfinite(self.high):
                bounds += f" and below {self.high:g}"
            raise FastRLError(f"{self.name} must be {bounds}, not {value!r}")
        return real


class EnvDescriptor(NamedTuple):
    id: str
    classes: int
    max_episode_steps: int
    record_words: int
    parameters: tuple[Parameter, ...]

    def names(self, *, of_reset: bool) -> list[str]:
        return [p.name for p in self.parameters if (p.use == "reset option") == of_reset]


_CONTINUOUS = Parameter("continuous", 0, "switch", -math.inf, math.inf)
NATIVE_ENVS = {
    id_: EnvDescriptor(id_, classes, limit, words, tuple(Parameter(*p) for p in parameters))
    for id_, classes, limit, words, parameters in core.env_kinds()
}


@dataclass(frozen=True)
class NativeTask:
    """A native environment's descriptor, with a value for each of its parameters."""

    name: str
    descriptor: EnvDescriptor
    values: Mapping[str, float]
    max_episode_steps: int | None

    @classmethod
    def build(
        cls,
        name: str,
        descriptor: EnvDescriptor,
        kwargs: Mapping[str, Any],
        max_episode_steps: int | None,
    ) -> "NativeTask":
        known = descriptor.names(of_reset=False)
        if unknown := [key for key in kwargs if key not in known]:
            raise NoNativeVersion(
                f"the native {name} does not take {', '.join(unknown)}"
                f" (it takes {', '.join(known) or 'no arguments'})"
            )
        values = {p.name: p.parse(kwargs.get(p.name, p.default)) for p in descriptor.parameters}
        return cls(name, descriptor, values, max_episode_steps)

    def spaces(self) -> tuple[Space, Space]:
        observations, actions = (
            spaces.Box(*np.array(bounds, np.float32).T)
            for bounds in core.env_bounds(self.descriptor.id, list(self.values.values()))
        )
        if self.descriptor.classes:
            return observations, spaces.Discrete(self.descriptor.classes)
        return observations, actions

    def reset_values(self, options: Mapping[str, Any]) -> list[float]:
        """The parameters for a reset with Gymnasium's `options`."""
        known = self.descriptor.names(of_reset=True)
        if unknown := [repr(key) for key in options if key not in known]:
            raise FastRLError(
                f"{self.name} has no reset option {', '.join(unknown)}"
                f" (it has {', '.join(known) or 'none'})"
            )
        values = {**self.values, **{key: FINITE.parse(key, v) for key, v in options.items()}}
        if "low" in known and "high" in known and values["low"] > values["high"]:
            raise FastRLError(f"low ({values['low']:g}) is above high ({values['high']:g})")
        return list(values.values())


def is_verified(spec: EnvSpec) -> bool:
    """Whether the environment registered under this id is one that the native version equals."""
    as_registered = spec.entry_point in (
        GYMNASIUM_EQUIVALENTS.get(spec.id, NATIVE_ENTRY_POINT),
        NATIVE_ENTRY_POINT,
    )
    return as_registered and not spec.additional_wrappers


def find_task(
    spec: EnvSpec, kwargs: Mapping[str, Any], max_episode_steps: int | None
) -> NativeTask:
    """The native version of what `gymnasium.make(spec, **kwargs)` makes."""
    if spec.id in GYMNASIUM_EQUIVALENTS and not is_verified(spec):
        raise NoNativeVersion(f"{spec.id} has been registered anew, as something else")
    options = {**spec.kwargs, **kwargs}
    kind_id = "CartPole-v1" if spec.id == "CartPole-v0" else options.pop("kind_id", spec.id)
    if spec.entry_point == _LANDER and spec.id in GYMNASIUM_EQUIVALENTS:
        continuous = _CONTINUOUS.parse(options.pop("continuous", False))
        kind_id = "LunarLanderContinuous-v3" if continuous else "LunarLander-v3"
    if kind_id not in NATIVE_ENVS:
        raise NoNativeVersion(f"{spec.id} has no native version")
    if options.get("render_mode") is None:
        options.pop("render_mode", None)
    asked = options.pop("max_episode_steps", None)
    if max_episode_steps is None and asked != -1:  # Gymnasium's way to ask for no limit.
        max_episode_steps = spec.max_episode_steps
        if asked is not None:
            max_episode_steps = COUNT.parse("max_episode_steps", asked)
    return NativeTask.build(spec.id, NATIVE_ENVS[kind_id], options, max_episode_steps)
