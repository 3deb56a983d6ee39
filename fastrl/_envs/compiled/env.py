"""The base class of compiled environments, which is also their interpreted version."""

import dataclasses
from typing import Any

import gymnasium
import numpy as np

from fastrl._config.fields import COUNT, optional
from fastrl._envs.compiled.conversion import (
    DType,
    Shape,
    as_action,
    as_numbers,
    as_observation,
    dtype_of,
    is_numeric,
    rounded,
    widened,
)
from fastrl._envs.compiled.fields import Field, fields_of
from fastrl._envs.spaces.trees import Array, leaves
from fastrl._utils.errors import FastRLError, log, suggest

_FLOAT, _BOOL = np.dtype(np.float64), np.dtype(np.bool_)


class CompiledEnv(gymnasium.Env[Any, Any]):
    """An environment in plain Python, which Numba compiles when an agent is given its class.

    A subclass sets `observation_space` and `action_space`, annotates its fields, and defines
    `reset_state`, `step_state` and `observe`. It may also define `action_masks` and `render`. A
    field with a default is a keyword argument, and one without is state. A field holds a `bool`, an
    `int`, a `float`, or a tuple or an array of a fixed size.

    An instance is an ordinary `gymnasium.Env` that the interpreter runs. A seed gives the same
    episode there as in the compiled version.

    Args:
        render_mode: as in Gymnasium.
        kwargs: values for the fields that have defaults, or for `max_episode_steps`.
    """

    max_episode_steps: int | None = None
    """Episodes are truncated after this many steps."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "CompiledEnv":
        # This is not in `__init__`, so that a subclass can use its fields anywhere in its own.
        env = super().__new__(cls)
        env._array_dtypes = {}
        env._episode_step = None
        for name, field in fields_of(cls).items():
            if hasattr(cls, name):
                setattr(env, name, _default(getattr(cls, name)))
            elif field.kind == "number":
                setattr(env, name, 0)
            elif field.items:
                setattr(env, name, (0,) * len(field.items))
            elif field.shape is not None:
                setattr(env, name, np.zeros(field.shape))
                if field.dtype is None:  # The first array that is assigned may choose another.
                    del env._array_dtypes[name]
        return env

    def __init__(self, *, render_mode: str | None = None, **kwargs: Any) -> None:
        self._array_dtypes: dict[str, DType]
        """The dtype that each array field is rounded to. The arrays themselves are widened."""
        self._episode_step: int | None
        """How many steps the episode has had, or None before the first reset."""
        name, fields = type(self).__name__, fields_of(type(self))
        known = [key for key in fields if hasattr(type(self), key)]
        for key, value in kwargs.items():
            if key not in (*known, "max_episode_steps"):
                hint = ", which is state since it has no default" if key in fields else ""
                raise FastRLError(
                    f"{name} does not take {key}{hint} (it takes"
                    f" {', '.join(known) or 'no arguments'}){suggest(key, known)}"
                )
            setattr(self, key, value)
        optional(COUNT).parse("max_episode_steps", self.max_episode_steps)
        if render_mode is not None:
            self.render_mode = render_mode

    def reset_state(self, rng: np.random.Generator) -> None:
        """Sets the fields for a new episode. All randomness must come from `rng`."""
        raise FastRLError(f"{type(self).__name__} must define reset_state(self, rng)")

    def step_state(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        """Advances the fields by one step, and returns `(reward, terminated)`.

        `action` is an `int` for a `Discrete` space, and otherwise an array of int64 or float64.
        """
        raise FastRLError(f"{type(self).__name__} must define step_state(self, action, rng)")

    def observe(self) -> Any:
        """Returns the observation: a number, an array, or a tuple of them, which are joined."""
        raise FastRLError(f"{type(self).__name__} must define observe(self)")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Gymnasium's `reset`, which calls `reset_state` and `observe`."""
        super().reset(seed=seed)
        if options:
            log.warning("reset's options have no effect on %s", type(self).__name__)
        self._episode_step = 0
        self.reset_state(self.np_random)
        return self._observe_and_show(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Gymnasium's `step`, which calls `step_state` and `observe`."""
        if self._episode_step is None:
            raise gymnasium.error.ResetNeeded("step needs a reset first")
        action = as_action(action, self.action_space, dict(leaves(self.action_space)))
        outcome = self.step_state(action, self.np_random)
        if not isinstance(outcome, tuple) or len(outcome) != 2:
            raise FastRLError(
                f"{type(self).__name__}.step_state must return (reward, terminated), not"
                f" {outcome!r}"
            )
        reward = _as_number(outcome[0], _FLOAT, "the reward")
        terminated = _as_number(outcome[1], _BOOL, "terminated")
        self._episode_step += 1
        limit = self.max_episode_steps
        truncated = limit is not None and self._episode_step >= limit
        return self._observe_and_show(), reward, terminated, truncated, {}

    def _observe_and_show(self) -> Any:
        self._round_arrays()
        observation = as_observation(self.observe(), self.observation_space)
        if self.render_mode == "human":
            self.render()
        return observation

    def _round_arrays(self) -> None:
        for name, dtype in self._array_dtypes.items():
            if dtype != widened(dtype) and (array := vars(self)[name]) is not None:
                array[...] = rounded(array, dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        field = fields_of(type(self)).get(name)
        if field is not None and not (value is None and _allows_none(type(self), name, field)):
            what = f"{type(self).__name__}.{name}"
            if field.kind == "number":
                value = _as_number(value, field.dtype or _FLOAT, what)
            elif field.kind == "tuple":
                value = _as_tuple(value, field, what)
            elif field.kind == "array" or _is_numeric_array(value):
                value = self._as_array(name, value, field, what)
        super().__setattr__(name, value)

    def _as_array(self, name: str, value: Any, field: Field, what: str) -> Array:
        current: Array | None = vars(self).get(name)
        if current is not None and current is value:  # As after `self.position += step`.
            return current
        shape, dtype = field.shape, field.dtype or self._array_dtypes.get(name)
        is_running = self._episode_step is not None
        if is_running and isinstance(current, np.ndarray):
            shape = current.shape
        if shape is None:
            shape = _shape_of(value, what)
        # A keyword argument may bring another dtype, but not so as to make floats into integers.
        if dtype is None or not (is_running or field.dtype is not None or dtype.kind == "f"):
            dtype = dtype_of(value, what)
        self._array_dtypes[name] = dtype
        return rounded(as_numbers(value, shape, dtype, what), dtype)


def _default(value: Any) -> Any:
    if not isinstance(value, dataclasses.Field):
        return value
    if value.default_factory is not dataclasses.MISSING:
        return value.default_factory()
    return value.default


def _allows_none(env_class: type, name: str, field: Field) -> bool:
    return field.may_be_none or getattr(env_class, name, 0) is None


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_numeric(value.dtype)


def _shape_of(value: Any, what: str) -> Shape:
    try:
        return tuple(np.shape(value))
    except ValueError:
        raise FastRLError(f"{what} must be an array, but its rows differ in length") from None


def _as_number(value: Any, dtype: DType, what: str) -> Any:
    # These are by far the most frequent cases, and an interpreted step is mostly assignments.
    if isinstance(value, float) and dtype == _FLOAT:
        return float(value)
    if type(value) is int and dtype == np.int64 and -(2**63) <= value < 2**63:
        return value
    if type(value) is bool and dtype == _BOOL:
        return value
    return rounded(as_numbers(value, (), dtype, what), dtype).item()


def _as_tuple(value: Any, field: Field, what: str) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list | np.ndarray):
        raise FastRLError(f"{what} must be a tuple, not {value!r}")
    dtypes = field.items if field.dtype is None else (field.dtype,) * len(value)
    if not dtypes:
        return value if isinstance(value, tuple) else tuple(value)
    if len(value) != len(dtypes):
        raise FastRLError(f"{what} must have {len(dtypes)} entries, not {len(value)}")
    return tuple(_as_number(x, dtype, what) for x, dtype in zip(value, dtypes, strict=True))
