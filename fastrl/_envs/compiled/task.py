"""A `CompiledEnv` class with its arguments, and how to find one behind an id."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from fastrl._config.fields import COUNT, optional
from fastrl._envs.compiled.env import CompiledEnv
from fastrl._envs.compiled.errors import run_error
from fastrl._envs.compiled.fields import fields_of
from fastrl._envs.compiled.fingerprint import digest_of_values
from fastrl._envs.compiled.layout import Layout
from fastrl._envs.spaces import Array, Space
from fastrl._utils.errors import FastRLError


def is_compiled_class(env: Any) -> bool:
    return isinstance(env, type) and issubclass(env, CompiledEnv)


def registered_class(spec: EnvSpec) -> Any:
    """The `CompiledEnv` class that is the id's entry point, or None."""
    creator: Any = spec.entry_point
    if isinstance(creator, str) and not creator.startswith("gymnasium."):
        try:
            creator = load_env_creator(creator)
        except (ImportError, AttributeError, ValueError, gymnasium.error.Error):
            return None  # Making the environment will report it.
    return creator if is_compiled_class(creator) else None


def set_time_limit(env: CompiledEnv, limit: int | None) -> None:
    if isinstance(type(env).max_episode_steps, property):
        raise FastRLError(
            f"{type(env).__name__} computes its own max_episode_steps, so that cannot be set"
        )
    env.max_episode_steps = limit


class CompiledTask:
    """`limit` replaces the class's time limit. A registered limit can only shorten the class's, as
    it does in `gymnasium.make`.
    """

    def __init__(
        self,
        env_class: type[CompiledEnv],
        kwargs: Mapping[str, Any],
        limit: int | None,
        spec: EnvSpec | None = None,
    ) -> None:
        self.env_class, self.spec, self.limit = env_class, spec, limit
        self.name = env_class.__name__ if spec is None else spec.id
        self.given_kwargs, self.kwargs = kwargs, {**(spec.kwargs if spec else {}), **kwargs}
        self._replaces_limit = limit is not None
        if spec is not None and "max_episode_steps" in kwargs:  # It is for `gymnasium.make`.
            asked, self._replaces_limit = self.kwargs.pop("max_episode_steps"), True
            self.limit = limit or optional(COUNT).parse(
                "max_episode_steps", None if asked == -1 else asked
            )
        try:
            self.sample = self.make_interpreted()
            """An instance that is never reset."""
        except TypeError as error:
            if not kwargs or "unexpected keyword argument" not in str(error):
                raise
            raise FastRLError(f"env_kwargs do not fit {self.name}: {error}") from None
        limits = [optional(COUNT).parse("max_episode_steps", self.sample.max_episode_steps)]
        if spec is not None and not self._replaces_limit:
            limits.append(spec.max_episode_steps)
        self.max_episode_steps = min((x for x in limits if x is not None), default=None)

    def make_interpreted(self) -> CompiledEnv:
        env = self.env_class(**self.kwargs)
        if self._replaces_limit:
            set_time_limit(env, self.limit)
        return env

    def spaces(self) -> tuple[Space, Space]:
        try:
            return self.sample.observation_space, self.sample.action_space
        except AttributeError as error:
            raise FastRLError(f"{self.name} lacks a space: {error}") from None

    def copy_of_sample(self) -> CompiledEnv:
        """A new instance with the sample's constants, even if `__init__` draws them at random."""
        env = copy.copy(self.sample)
        for name, value in vars(env).items():
            if name in env._array_dtypes or isinstance(value, list | dict | set):
                vars(env)[name] = copy.copy(value)
        env.render_mode = None
        return env

    @cached_property
    def trial(self) -> CompiledEnv:
        """An instance that has been reset, which shows the shapes and dtypes of its arrays."""
        env = self.copy_of_sample()
        try:
            env.reset(seed=0)
        except Exception as error:
            if isinstance(error, AttributeError) and error.name in fields_of(self.env_class):
                raise FastRLError(
                    f"{self.name}.{error.name} is used before it has a value: assign a whole array"
                    " to it first, or annotate its shape, as in Annotated[np.ndarray, (3, 3)]"
                ) from error
            raise run_error(f"{self.name}, reset", error) from error
        return env

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.trial, vars(self.sample))

    @cached_property
    def memory(self) -> tuple[Array, Array]:
        """The words of an instance's state before its first reset, and the shared words."""
        return self.layout.pack(vars(self.sample))

    @cached_property
    def description(self) -> dict[str, Any]:
        """What a saved state must agree with."""
        return {
            "environment": self.env_class.__name__,
            "fields": self.layout.describe(),
            "max_episode_steps": self.max_episode_steps,
            "digest of keyword arguments": digest_of_values(self._arguments()),
        }

    def _arguments(self) -> dict[str, Any]:
        defaults = (name for name in vars(self.sample) if hasattr(self.env_class, name))
        values = {**self.kwargs, **{name: vars(self.sample)[name] for name in defaults}}
        return dict(sorted(values.items()))

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("trial", "layout")}
