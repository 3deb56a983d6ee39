"""`fastrl play`."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import gymnasium

from fastrl._cli.commands import PlaySettings
from fastrl._cli.stored import load_with_env
from fastrl._cli.video import filming
from fastrl._envs.choice import choose_source
from fastrl._envs.game_ids import make_game
from fastrl._envs.registry import find_spec, is_known, make_registered
from fastrl._errors import FastRLError
from fastrl._evaluation import evaluate

_DEFAULT_FPS = 30


def _filmed(env: Any, add_frame: Callable[[Any], None]) -> Any:
    """Changed in place, since each kind of environment has wrappers of its own."""

    def with_a_frame(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            result = method(*arguments, **options)
            add_frame(env.render())
            return result

        return call

    env.reset, env.step = with_a_frame(env.reset), with_a_frame(env.step)
    return env


def _require_display() -> None:
    names = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    if sys.platform == "linux" and not any(map(os.environ.get, names)):
        raise FastRLError("there is no display to open a window on: pass --video out.gif")


def run(source: str, settings: PlaySettings) -> None:
    if settings.video is None:
        _require_display()
    else:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    agent = load_with_env(Path(source), settings)
    envs, mode = agent._env_source().original, "human" if settings.video is None else "rgb_array"
    if envs.backend not in ("gymnasium", "pettingzoo") or not is_known(envs.name):
        raise FastRLError(
            f"only Gymnasium's and PettingZoo's environments render, and this is {envs.backend}'s"
        )
    metadata = envs._unwrapped.metadata
    if not {mode, "rgb_array"} & set(metadata.get("render_modes", ())):
        raise FastRLError(f"{envs.name} has no {mode} render mode")

    kwargs = {**agent._settings.env_kwargs, "render_mode": mode}
    is_game, limit = envs.backend == "pettingzoo", agent._settings.max_episode_steps
    fps = metadata.get("render_fps") or _DEFAULT_FPS
    film = nullcontext() if settings.video is None else filming(Path(settings.video), fps)
    with film as add_frame:

        def make() -> Any:
            if is_game:
                env = make_game(envs.name, kwargs)
            else:
                env = make_registered(find_spec(envs.name), kwargs, limit)
            return env if add_frame is None else _filmed(env, add_frame)

        try:
            result = evaluate(
                agent,
                choose_source(make, {"max_episode_steps": limit if is_game else None}),
                settings.episodes,
                1,
                settings.seed,
                deterministic=settings.deterministic,
            )
        except gymnasium.error.DependencyNotInstalled as error:
            raise FastRLError(f"{envs.name} cannot render: {error}") from None
    for number, (total, length) in enumerate(zip(result.returns, result.lengths, strict=True), 1):
        print(f"episode {number}: return {total:.1f} in {length:,} steps")
    if settings.video is not None:
        print(f"wrote {settings.video}")
