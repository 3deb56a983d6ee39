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
from fastrl._envs.gym.atari import FRAME_SKIP, FRAMES_PER_SECOND, Game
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
# GIF viewers slow down any animation that has a higher frame rate.
_MAX_GIF_FPS = 50


def _video_writer(path: Path, fps: float) -> AbstractContextManager[AddFrame]:
    """Yields a function that adds a frame. The file is written if the block raises no error."""
    writers = {".gif": _gif_writer, ".mp4": _mp4_writer}
    if path.suffix.lower() not in writers:
        raise FastRLError(f"a video must end in .gif or .mp4, and {path} does not")
    return writers[path.suffix.lower()](path.expanduser(), fps)


def _to_rgb(frame: Any) -> Array:
    pixels = np.asarray(frame)
    if pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or pixels.dtype != np.uint8:
        raise RunError(f"render() gave {pixels.dtype} of shape {pixels.shape}, not an RGB image")
    return np.ascontiguousarray(pixels[..., :3])


@contextmanager
def _gif_writer(path: Path, fps: float) -> Iterator[AddFrame]:
    image = import_extra("PIL.Image", "pillow", "video", "a GIF")
    stride, seen = math.ceil(fps / _MAX_GIF_FPS), 0
    frames: list[Any] = []

    def add(frame: Any) -> None:
        nonlocal seen
        if seen % stride == 0:
            pixels = _to_rgb(frame)
            if len(frames) % 100 == 0:  # Saving needs about as much memory again.
                require_memory(len(frames) * pixels.size // 2, "this GIF (an MP4 needs little)")
            frames.append(image.fromarray(pixels).quantize(method=image.Quantize.FASTOCTREE))
        seen += 1

    yield add
    # A GIF's durations are in hundredths of a second. Rounding each frame's start time, instead of
    # its duration, keeps the errors from adding up.
    times = np.round(np.arange(len(frames) + 1) * 100 * stride / fps).astype(int)
    content = io.BytesIO()
    durations = (10 * np.diff(times)).tolist()
    frames[0].save(
        content, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0
    )
    write_atomically(path, content.getvalue())


@contextmanager
def _mp4_writer(path: Path, fps: float) -> Iterator[AddFrame]:
    ffmpeg = import_extra("imageio_ffmpeg", "imageio-ffmpeg", "video", "an MP4")
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder) / "draft.mp4"
        encoders: list[Any] = []  # Empty until the first frame gives the video's size.

        def add(frame: Any) -> None:
            pixels = _to_rgb(frame)
            # H.264 needs an even width and height.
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


def _record_frames(env: Any, add_frame: Callable[[Any], None]) -> Any:
    """Makes `env` add a frame after every reset and step.

    The methods are patched in place, because Gymnasium and PettingZoo have different wrappers.
    """

    def then_add_frame(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            result = method(*arguments, **options)
            add_frame(env.render())
            return result

        return call

    env.reset, env.step = then_add_frame(env.reset), then_add_frame(env.step)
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
    internals = internals_of(agent)
    env_factory = internals.require_env_factory().original
    mode = "human" if settings.video is None else "rgb_array"
    if env_factory.backend not in ("gymnasium", "pettingzoo") or not is_known(env_factory.name):
        raise FastRLError(
            "only registered Gymnasium and PettingZoo environments can render, and this one runs"
            f" on {env_factory.backend}"
        )
    metadata = env_factory.unwrapped.metadata
    if not {mode, "rgb_array"} & set(metadata.get("render_modes", ())):
        raise FastRLError(f"{env_factory.name} has no {mode} render mode")

    kwargs = {**internals.settings.env_kwargs, "render_mode": mode}
    is_pettingzoo_env = env_factory.backend == "pettingzoo"
    limit = internals.settings.max_episode_steps
    around_make = {
        "max_episode_steps": limit if is_pettingzoo_env else None,
        "env_wrapper": internals.settings.env_wrapper,
    }
    fps = metadata.get("render_fps") or _DEFAULT_FPS
    if internals.settings.atari_preprocessing:
        fps = FRAMES_PER_SECOND / FRAME_SKIP
    recording = (
        nullcontext() if settings.video is None else _video_writer(Path(settings.video), fps)
    )
    with recording as add_frame:

        def make() -> Any:
            if is_pettingzoo_env:
                env = make_pettingzoo_env(env_factory.name, kwargs)
            elif internals.settings.atari_preprocessing:
                env = Game.of(env_factory.name, kwargs, limit).make()
            else:
                env = make_registered(find_spec(env_factory.name), kwargs, limit)
            return env if add_frame is None else _record_frames(env, add_frame)

        try:
            result = evaluate(
                agent,
                choose_env_factory(make, around_make),
                settings.episodes,
                1,
                settings.seed,
                deterministic=settings.deterministic,
            )
        except gymnasium.error.DependencyNotInstalled as error:
            raise FastRLError(f"{env_factory.name} cannot render: {error}") from None
    for number, (total, length) in enumerate(zip(result.returns, result.lengths, strict=True), 1):
        print(f"episode {number}: return {total:.1f} in {length:,} steps")
    if settings.video is not None:
        print(f"wrote {settings.video}")
