"""`fastrl.play`: shows an agent's episodes in a window or in a notebook, or records them."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import gymnasium

from fastrl._config.fields import optional, text
from fastrl._envs.factory import EnvFactory, PythonEnvFactory
from fastrl._envs.gym.atari import FRAME_SKIP, FRAMES_PER_SECOND, Game, is_atari_id
from fastrl._envs.make import (
    choose_env_factory,
    is_env_maker,
    original_factory,
    why_kwargs_do_not_fit,
)
from fastrl._envs.registry import find_spec, is_known, make_pettingzoo_env, make_registered, resolve
from fastrl._training.agent import Agent, internals_of
from fastrl._training.evaluation import Evaluation, evaluate
from fastrl._training.internals import AgentInternals
from fastrl._training.video import AddFrame, video_writer
from fastrl._utils.errors import FastRLError
from fastrl._utils.notebook import notebook_display

_DEFAULT_FPS = 30


class _Stage(NamedTuple):
    """An environment that renders, before any of the agent's wrappers."""

    make: Callable[[], Any]
    around_make: dict[str, Any]
    """The agent's settings that `make` leaves to be applied."""
    fps: float
    users_object: Any = None
    """What `make` returns, if that belongs to the user and must stay open."""


def play(
    agent: Agent,
    env: Any = None,
    episodes: int = 1,
    *,
    video: str | os.PathLike[str] | None = None,
    seed: int = 0,
    deterministic: bool = True,
) -> Evaluation:
    """Renders whole episodes, as `fastrl play` does, and returns their results.

    A notebook shows the episodes below the cell. Elsewhere, they appear in a window, unless they
    are recorded. Recording needs the `video` extra, and so does a notebook.

    Args:
        agent: a fastrl agent.
        env: an id, an environment, or a class or a function that makes one. None is the agent's
            own, with its settings. To show a window, an environment that you make yourself needs
            `render_mode="human"`.
        episodes: how many episodes to play.
        video: a `.gif` or `.mp4` file to record the episodes to.
        seed: decides the episodes, and any sampled actions.
        deterministic: take the most likely actions. Otherwise they are sampled.
    """
    internals, display = internals_of(agent), notebook_display()
    name = optional(text("FILE")).parse("video", video)
    if name is None and display is None:
        require_display('video="out.gif"')
    with ExitStack() as files:
        path = None if name is None else Path(name).expanduser()
        if path is None and display is not None:
            path = Path(files.enter_context(tempfile.TemporaryDirectory())) / "episodes.gif"
        stage = _stage(internals, env, "human" if path is None else "rgb_array")
        with ExitStack() as recording:
            add_frame = None
            if path is not None:
                add_frame = recording.enter_context(video_writer(path, stage.fps))

            def make() -> Any:
                made = stage.make()
                if add_frame is not None:
                    _record_frames(made, add_frame, recording)
                return made

            try:
                source = make if stage.users_object is None else make()
                factory = choose_env_factory(source, stage.around_make)
                result = evaluate(agent, factory, episodes, 1, seed, deterministic=deterministic)
            except gymnasium.error.DependencyNotInstalled as error:
                raise FastRLError(f"the environment cannot render: {error}") from None
        if display is not None and path is not None:
            if path.suffix.lower() == ".gif":
                display.display(display.Image(path.read_bytes(), format="gif"))
            else:
                display.display(display.Video(str(path), embed=True, mimetype="video/mp4"))
    return result


def require_display(remedy: str) -> None:
    names = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    if sys.platform == "linux" and not any(map(os.environ.get, names)):
        raise FastRLError(f"there is no display to open a window on: pass {remedy}")


def _record_frames(env: Any, add_frame: AddFrame, until: ExitStack) -> None:
    """Makes `env` add a frame after every reset and step.

    The methods are patched in place, because Gymnasium and PettingZoo have different wrappers.
    """

    def then_add_frame(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        add_frame(env.render())
        return result

    # An environment that was made without a mode reads this attribute only when it renders.
    if getattr(env.unwrapped, "render_mode", None) is None:
        until.enter_context(patch.object(env.unwrapped, "render_mode", "rgb_array", create=True))
    for name in ("reset", "step"):
        until.enter_context(patch.object(env, name, partial(then_add_frame, getattr(env, name))))


def _stage(agent: AgentInternals, env: Any, mode: str) -> _Stage:
    """The agent's own environment gets its settings, and another id only its wrappers."""
    s, is_own = agent.settings, env is None or env is agent.env_source
    if is_own:
        factory = agent.require_env_factory().original
        env = factory.id or agent.env_source
    else:
        env = resolve(env, {"strict": s.strict})
        factory = original_factory(env)
    kwargs, limit = (s.env_kwargs, s.max_episode_steps) if is_own else ({}, None)
    _require_rendering(factory, mode)
    fps = factory.unwrapped.metadata.get("render_fps") or _DEFAULT_FPS
    wrappers = s.env_wrapper if is_own or isinstance(env, str) else ()
    around_make = {"env_wrapper": wrappers, "max_episode_steps": limit}

    if isinstance(env, str):
        name, kwargs = factory.name, {**kwargs, "render_mode": mode}
        if factory.backend == "pettingzoo":
            return _Stage(partial(make_pettingzoo_env, name, kwargs), around_make, fps)
        make: Callable[[], Any] = partial(make_registered, find_spec(name), kwargs, limit)
        if s.atari_preprocessing and is_atari_id(name):
            make, fps = Game.of(name, kwargs, limit).make, FRAMES_PER_SECOND / FRAME_SKIP
        return _Stage(make, {"env_wrapper": wrappers}, fps)
    with_mode = {**kwargs, "render_mode": mode}
    if is_env_maker(env) and why_kwargs_do_not_fit(env, with_mode) is None:
        return _Stage(partial(env, **with_mode), around_make, fps)
    found = getattr(factory.unwrapped, "render_mode", None)
    if found != mode and (found is not None or mode == "human"):
        raise FastRLError(
            f"{factory.name} was made with render_mode={found!r}: pass play an id, or an"
            f" environment that was made with render_mode={mode!r}"
        )
    if is_env_maker(env):
        return _Stage(partial(env, **kwargs), around_make, fps)
    return _Stage(lambda: env, around_make, fps, env)


def _require_rendering(factory: EnvFactory, mode: str) -> None:
    is_single = isinstance(factory, PythonEnvFactory) and factory.backend != "native"
    if not is_single or (factory.id is not None and not is_known(factory.name)):
        raise FastRLError(
            "only single Gymnasium and PettingZoo environments can render, and this one is"
            f" {factory.name} on {factory.backend}"
        )
    has_it = getattr(factory.unwrapped, "render_mode", None) == mode
    if not (
        has_it or {mode, "rgb_array"} & set(factory.unwrapped.metadata.get("render_modes", ()))
    ):
        raise FastRLError(f"{factory.name} has no {mode} render mode")
