"""`fastrl play`."""

import io
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from fastrl._cli.commands import PlaySettings
from fastrl._cli.load_agent import load_with_env
from fastrl._envs.make import choose_env_factory
from fastrl._envs.registry import find_spec, is_known, make_pettingzoo_env, make_registered
from fastrl._envs.spaces import Array
from fastrl._training.agent import internals_of
from fastrl._training.evaluation import evaluate
from fastrl._utils.errors import FastRLError, RunError
from fastrl._utils.files import write_atomically
from fastrl._utils.optional import import_extra
from fastrl._utils.resources import require_memory

AddFrame = Callable[[Any], None]
# Viewers slow down anything faster.
_FASTEST_GIF = 50


def filming(path: Path, fps: float) -> AbstractContextManager[AddFrame]:
    """The file appears when the block ends without an error."""
    writers = {".gif": _gif, ".mp4": _mp4}
    if path.suffix.lower() not in writers:
        raise FastRLError(f"a video must end in .gif or .mp4, unlike {path}")
    return writers[path.suffix.lower()](path.expanduser(), fps)


def _pixels(frame: Any) -> Array:
    pixels = np.asarray(frame)
    if pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or pixels.dtype != np.uint8:
        raise RunError(f"render() gave {pixels.dtype} of shape {pixels.shape}, not an RGB image")
    return np.ascontiguousarray(pixels[..., :3])


@contextmanager
def _gif(path: Path, fps: float) -> Iterator[AddFrame]:
    image = import_extra("PIL.Image", "pillow", "video", "a GIF")
    stride, seen = math.ceil(fps / _FASTEST_GIF), 0
    frames: list[Any] = []

    def add(frame: Any) -> None:
        nonlocal seen
        if seen % stride == 0:
            pixels = _pixels(frame)
            if len(frames) % 100 == 0:  # Saving takes about as much again.
                require_memory(len(frames) * pixels.size // 2, "this GIF (an MP4 needs little)")
            frames.append(image.fromarray(pixels).quantize(method=image.Quantize.FASTOCTREE))
        seen += 1

    yield add
    # A GIF counts in hundredths of a second, so round the times and not the durations.
    times = np.round(np.arange(len(frames) + 1) * 100 * stride / fps).astype(int)
    content = io.BytesIO()
    durations = (10 * np.diff(times)).tolist()
    frames[0].save(
        content, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0
    )
    write_atomically(path, content.getvalue())


@contextmanager
def _mp4(path: Path, fps: float) -> Iterator[AddFrame]:
    ffmpeg = import_extra("imageio_ffmpeg", "imageio-ffmpeg", "video", "an MP4")
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder) / "draft.mp4"
        encoders: list[Any] = []  # One, once a frame has shown the size.

        def add(frame: Any) -> None:
            pixels = _pixels(frame)
            # H.264 needs even sides.
            pixels = np.pad(
                pixels, [(0, len(pixels) % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge"
            )
            if not encoders:
                size = pixels.shape[1::-1]
                encoders.append(ffmpeg.write_frames(str(draft), size, fps=fps, macro_block_size=1))
                encoders[0].send(None)
            encoders[0].send(pixels)

        try:
            yield add
        finally:
            for encoder in encoders:
                encoder.close()
        write_atomically(path, draft.read_bytes())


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
    envs, mode = (
        internals_of(agent).require_env_factory().original,
        "human" if settings.video is None else "rgb_array",
    )
    if envs.backend not in ("gymnasium", "pettingzoo") or not is_known(envs.name):
        raise FastRLError(
            f"only Gymnasium's and PettingZoo's environments render, and this is {envs.backend}'s"
        )
    metadata = envs.unwrapped.metadata
    if not {mode, "rgb_array"} & set(metadata.get("render_modes", ())):
        raise FastRLError(f"{envs.name} has no {mode} render mode")

    kwargs = {**internals_of(agent).settings.env_kwargs, "render_mode": mode}
    is_pettingzoo_env, limit = (
        envs.backend == "pettingzoo",
        internals_of(agent).settings.max_episode_steps,
    )
    fps = metadata.get("render_fps") or _DEFAULT_FPS
    film = nullcontext() if settings.video is None else filming(Path(settings.video), fps)
    with film as add_frame:

        def make() -> Any:
            if is_pettingzoo_env:
                env = make_pettingzoo_env(envs.name, kwargs)
            else:
                env = make_registered(find_spec(envs.name), kwargs, limit)
            return env if add_frame is None else _filmed(env, add_frame)

        try:
            result = evaluate(
                agent,
                choose_env_factory(
                    make, {"max_episode_steps": limit if is_pettingzoo_env else None}
                ),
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
