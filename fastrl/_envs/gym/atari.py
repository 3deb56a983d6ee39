"""Atari's standard preprocessing (Mnih et al. 2015): who gets it, and its form for one environment.

The environments give single frames and raw rewards. The settings `frame_stack` and `reward_clip`
do the rest, so a replay buffer can store each frame once, and the reported scores stay raw.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

from fastrl._config.fields import BOOLEAN, NATURAL, number, optional
from fastrl._envs.gym.sync import Env
from fastrl._envs.registry import find_spec, is_registered, make_registered
from fastrl._envs.spaces import Array
from fastrl._utils.errors import FastRLError, log

SIDE, FRAME_SKIP, MOST_NOOPS = 84, 4, 30
FRAMES_PER_SECOND = 60
NOOP = 0
_ENTRY_POINT = "ale_py.env:AtariEnv"
_IMPLIED_SETTINGS = {"frame_stack": 4, "reward_clip": 1.0}
# These keyword arguments of ale-py's decide what a step is, and so does the preprocessing.
_STEP_KWARGS = ("obs_type", "frameskip", "continuous", "sound_obs")
_CHECKED_KWARGS = {"repeat_action_probability": number(0, 1), "full_action_space": BOOLEAN}
# It stands for ALE's "no limit", and its frames still fit in ALE's 32-bit counter.
_LONGEST_GAME = 2**28


def is_atari_id(env: Any) -> bool:
    """Whether a resolved `env` is the id of one of ale-py's games that shows its screen."""
    if not (isinstance(env, str) and is_registered(env.rpartition(":")[2])):
        return False
    spec = find_spec(env)
    return spec.entry_point == _ENTRY_POINT and spec.kwargs.get("obs_type") != "ram"


def has_frame_limit(env: Any) -> bool:
    """Whether it is one of ale-py's games, and the emulator itself truncates its episodes."""
    ale: Any = getattr(env, "ale", None)
    return type(ale).__name__ == "ALEInterface" and ale.getInt("max_num_frames_per_episode") > 0


def _why_raw(given: Mapping[str, Any], *, has_modules: bool) -> str | None:
    """Finds a sign that the user has made their own plans for the frames."""
    if has_modules:
        return "your own modules read the frames"
    if given.get("env_wrapper"):
        return "env_wrapper is set"
    if given.get("env_backend") == "gymnasium":
        return "env_backend is gymnasium"
    taken = [key for key in _STEP_KWARGS if key in given.get("env_kwargs", {})]
    return f"env_kwargs set {taken[0]}" if taken else None


def gets_preprocessing(env: Any, given: Mapping[str, Any]) -> bool:
    """Whether a new agent with the built-in networks and the user's settings, `given`, gets it."""
    if not is_atari_id(env):
        return False
    asked = given.get("atari_preprocessing")
    return _why_raw(given, has_modules=False) is None if asked is None else bool(asked)


def settle_preprocessing(
    env: Any, given: Mapping[str, Any], *, has_modules: bool
) -> dict[str, Any]:
    """Returns `given` with `atari_preprocessing` decided, for a new agent on an Atari game."""
    if not is_atari_id(env) or given.get("atari_preprocessing") is not None:
        return dict(given)
    if reason := _why_raw(given, has_modules=has_modules):
        log.warning(
            f"{env} does not get the standard Atari preprocessing, since {reason}. Set"
            " atari_preprocessing to true to get it, or to false to go without this warning"
        )
    return {**given, "atari_preprocessing": reason is None}


def implied_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The part of the preprocessing that is made of other settings, which the user may override."""
    return dict(_IMPLIED_SETTINGS) if given.get("atari_preprocessing") else {}


class Game(NamedTuple):
    """One of ale-py's ids, with the user's keyword arguments and time limit."""

    spec: EnvSpec
    kwargs: Mapping[str, Any]
    most_steps: int
    """The time limit of a whole game, in steps of `FRAME_SKIP` frames."""

    @classmethod
    def of(cls, env: Any, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> "Game":
        if not is_atari_id(env):
            name = env if isinstance(env, str) else "an environment that is passed without an id"
            raise FastRLError(
                f"atari_preprocessing needs one of ale-py's ids, such as ALE/Pong-v5, not {name}"
            )
        spec, kwargs = find_spec(env), dict(kwargs)
        # Other libraries' preprocessing asks for a frameskip of 1, and then skips 4 frames itself.
        if kwargs.get("frameskip") in (1, FRAME_SKIP):
            del kwargs["frameskip"]
        for key in _STEP_KWARGS:
            if kwargs.get(key, False) is not False:
                raise FastRLError(
                    f"env_kwargs set {key} to {kwargs[key]!r}, but atari_preprocessing gives grey"
                    f" frames, skips {FRAME_SKIP} and takes discrete actions: turn it off"
                )
            kwargs.pop(key, None)
        for key, kind in _CHECKED_KWARGS.items():
            if key in kwargs:
                kwargs[key] = kind.parse(key, kwargs[key])
        name = "max_num_frames_per_episode"
        frames = optional(NATURAL).parse(name, kwargs.pop(name, spec.kwargs.get(name)))
        steps = max_episode_steps or (-(-frames // FRAME_SKIP) if frames else _LONGEST_GAME)
        return cls(spec, kwargs, min(steps, _LONGEST_GAME))

    def option(self, name: str) -> Any:
        return self.kwargs.get(name, self.spec.kwargs.get(name))

    def make(self) -> Env:
        """Returns one preprocessed environment."""
        # The wrapper reads only the screens that it needs, so it asks for the cheapest observation.
        raw = {"obs_type": "ram", "frameskip": 1, "max_num_frames_per_episode": 0}
        frames = _GreyFrames(make_registered(self.spec, {**self.kwargs, **raw}, None))
        return _Lives(RecordEpisodeStatistics(TimeLimit(frames, self.most_steps)))


def start_action(env: Any) -> int:
    """The action that begins each life. Games such as Breakout stand still until FIRE."""
    meanings = env.unwrapped.get_action_meanings()
    return int(meanings.index("FIRE")) if "FIRE" in meanings else NOOP


class _RowShrinker:
    """Turns `size` rows into `SIDE`, each the mean of the area that it covers.

    A product of matrices would do too, but waking BLAS's threads for it can take milliseconds.
    """

    def __init__(self, size: int) -> None:
        edges = np.linspace(0, size, SIDE + 1)[:, None]
        rows = edges[:-1].astype(int) + np.arange(math.ceil(size / SIDE) + 1)
        overlaps = np.minimum(edges[1:], rows + 1) - np.maximum(edges[:-1], rows)
        self._rows = rows.clip(max=size - 1)
        self._weights = (overlaps.clip(0) * SIDE / size).astype(np.float32)

    def __call__(self, image: Array) -> Array:
        shrunk: Array = np.einsum("rk,rkc->rc", self._weights, image[self._rows])
        return shrunk


class _GreyFrames(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Starts with no-ops, repeats each action, and shrinks the maximum of the last two screens."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._ale = env.get_wrapper_attr("ale")
        self._screens = np.zeros((2, *self._ale.getScreenDims()), np.uint8)
        self._shrink_rows, self._shrink_columns = map(_RowShrinker, self._screens.shape[1:])
        self.observation_space = gymnasium.spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
        self.metadata = {**env.metadata, "render_fps": FRAMES_PER_SECOND // FRAME_SKIP}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, MOST_NOOPS + 1)):
            _, _, terminated, _, info = self.env.step(NOOP)
            if terminated:
                _, info = self.env.reset()
        self._screens[:] = self._ale.getScreenGrayscale()
        return self._frame(), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for frames_left in reversed(range(FRAME_SKIP)):
            _, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
            if frames_left < len(self._screens):
                self._ale.getScreenGrayscale(self._screens[frames_left])
        return self._frame(), total, terminated, truncated, info

    def _frame(self) -> Array:
        # Some games draw an object only on every other screen.
        screen = np.maximum(*self._screens).astype(np.float32)
        shrunk = self._shrink_columns(self._shrink_rows(screen).T).T
        frame: Array = np.rint(shrunk).astype(np.uint8, order="C")
        return frame


class _Lives(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Each life is an episode, and its reset presses FIRE. A reset with a seed starts a game."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._start_action, self._lives, self._game_goes_on = start_action(env), 0, False
        self._early_end: tuple[Any, ...] | None = None
        """The step of the latest reset, if it ended the game. Only a step can report that."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None or not self._game_goes_on:
            self.env.reset(seed=seed, options=options)
        frame, _, terminated, truncated, info = result = self.env.step(self._start_action)
        self._early_end = result if terminated or truncated else None
        self._lives, self._game_goes_on = info["lives"], False
        return frame, {"lives": self._lives}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        frame, reward, terminated, truncated, info = self._early_end or self.env.step(action)
        # Some games show no lives for a few frames before they end.
        is_life_lost = 0 < info["lives"] < self._lives
        self._lives = info["lives"]
        self._game_goes_on = is_life_lost and not (terminated or truncated)
        return frame, reward, terminated or self._game_goes_on, truncated, info
