"""Turns what a script passes as `env` into a vector environment with Stable-Baselines3's API."""

import time
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers import TransformObservation

from fastrl._envs.registry import find_spec, make_registered
from fastrl._envs.spaces import Array, Space
from fastrl._training.checkpoint.sb3.inputs import has_channels_last, is_sb3_image
from fastrl._utils.errors import FastRLError, log
from fastrl.sb3._library import imported


def _parts(space: Space) -> Mapping[str | None, Space]:
    return dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}


def images_of(space: Space) -> dict[str | None, tuple[int, ...]]:
    """The shapes of what Stable-Baselines3 takes for images, by key. None is the whole space."""
    return {key: part.shape or () for key, part in _parts(space).items() if is_sb3_image(part)}


def channels_first_space(space: Space) -> Space:
    """Stable-Baselines3 shows its networks every image with the channels first."""
    parts = dict(_parts(space))
    for key, shape in images_of(space).items():
        if has_channels_last(parts[key]):
            parts[key] = spaces.Box(0, 255, (shape[2], *shape[:2]), np.uint8)
    return parts[None] if None in parts else spaces.Dict(list(parts.items()))  # type: ignore[arg-type]


def channels_first(observation: Any, shapes: Mapping[str | None, tuple[int, ...]]) -> Any:
    """Moves the channels of those images, single or in a batch, that fit `shapes` only then."""

    def moved(image: Any, shape: tuple[int, ...]) -> Any:
        found = np.shape(image)[-3:]
        is_last = found != shape and found == (*shape[1:], shape[0])
        return np.moveaxis(image, -1, -3) if is_last else image

    if None in shapes:
        return moved(observation, shapes[None])
    if shapes and isinstance(observation, Mapping):
        return {k: moved(v, shapes[k]) if k in shapes else v for k, v in observation.items()}
    return observation


class SingleEnv:
    """One environment, as Stable-Baselines3's `DummyVecEnv` around a `Monitor` presents it.

    It serves scripts that have not imported Stable-Baselines3.
    """

    num_envs = 1

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        space = channels_first_space(env.observation_space)
        if space != env.observation_space:
            shapes = images_of(space)
            env = TransformObservation(env, lambda x: channels_first(x, shapes), space)
        self.envs, self.render_mode = [env], env.render_mode
        self.observation_space, self.action_space = space, env.action_space
        self.next_seed: int | None = None
        self._started, self._return, self._length = time.time(), 0.0, 0

    def _batch(self, observation: Any) -> Any:
        batch: Any = create_empty_array(self.observation_space, 1)
        return concatenate(self.observation_space, [observation], batch)

    def seed(self, seed: int | None = None) -> list[int | None]:
        self.next_seed = seed
        return [seed]

    def reset(self) -> Any:
        observation, _ = self.envs[0].reset(seed=self.next_seed)
        self.next_seed, self._return, self._length = None, 0.0, 0
        return self._batch(observation)

    def step(self, actions: Any) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        observation, reward, terminated, truncated, info = self.envs[0].step(actions[0])
        rewards = np.full(1, reward, np.float32)
        self._return += float(np.asarray(reward).item())
        self._length += 1
        info = {**info, "TimeLimit.truncated": bool(truncated and not terminated)}
        if not (terminated or truncated):
            return self._batch(observation), rewards, np.zeros(1, bool), [info]
        seconds = time.time() - self._started
        info.setdefault("episode", {"r": self._return, "l": self._length, "t": seconds})
        info["terminal_observation"] = observation
        return self.reset(), rewards, np.ones(1, bool), [info]

    def render(self, mode: str | None = None) -> Any:
        """With the mode "human", it shows the environment's "rgb_array" frame in a window."""
        if mode in (None, self.render_mode):
            return self.envs[0].render()
        if (mode, self.render_mode) != ("human", "rgb_array"):
            log.warning(
                f"an environment whose render_mode is {self.render_mode} has no {mode} mode"
            )
            return None
        import pygame

        frame = pygame.surfarray.make_surface(np.swapaxes(np.asarray(self.envs[0].render()), 0, 1))
        pygame.display.set_mode(frame.get_size()).blit(frame, (0, 0))
        pygame.display.flip()
        pygame.event.pump()
        return None

    def has_attr(self, attr_name: str) -> bool:
        return self.envs[0].has_wrapper_attr(attr_name)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [self.envs[0].get_wrapper_attr(attr_name)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self.envs[0].set_wrapper_attr(attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        return [self.envs[0].get_wrapper_attr(method_name)(*args, **kwargs)]

    def close(self) -> None:
        self.envs[0].close()


def _make(env_id: str) -> Any:
    """As in Stable-Baselines3, it can draw frames if its environment has that mode."""
    spec = find_spec(env_id)
    env = make_registered(spec, {}, None)
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        return env
    env.close()
    return make_registered(spec, {"render_mode": "rgb_array"}, None)


def as_vec_env(env: Any, verbose: int) -> Any:
    """Takes a resolved id, a `gymnasium.Env`, or a `VecEnv`."""
    if isinstance(env, str):
        env = _make(env)
    library = imported("base_class")
    if isinstance(env, SingleEnv):
        if library is None:
            return env
        # The script has imported Stable-Baselines3 since, whose functions take only its own class.
        seed, env = env.next_seed, as_vec_env(env.envs[0], 0)
        if seed is not None:
            env.seed(seed)
    is_vec_env = library is not None and isinstance(env, library.VecEnv)
    if not (is_vec_env or isinstance(env, gymnasium.Env)):
        raise FastRLError(
            "env must be an id, a gymnasium.Env or one of Stable-Baselines3's VecEnvs, not"
            f" {type(env).__name__}. fastrl's own agents, such as fastrl.PPO, take more kinds"
        )
    return SingleEnv(env) if library is None else library.BaseAlgorithm._wrap_env(env, verbose)


def find_vec_normalize(vec_env: Any) -> Any:
    library = imported("base_class")
    return None if library is None else library.unwrap_vec_normalize(vec_env)
