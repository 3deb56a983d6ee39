"""Writes rendered frames as a GIF or an MP4."""

import io
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fastrl._envs.spaces import Array
from fastrl._utils.errors import FastRLError, RunError
from fastrl._utils.files import write_atomically
from fastrl._utils.optional import import_extra
from fastrl._utils.resources import require_memory

AddFrame = Callable[[Any], None]
# GIF viewers slow down any animation that has a higher frame rate.
_MAX_GIF_FPS = 50


def video_writer(path: Path, fps: float) -> AbstractContextManager[AddFrame]:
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
