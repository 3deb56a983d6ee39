"""Frames into a GIF or an MP4."""

import io
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fastrl._errors import FastRLError, RunError
from fastrl._extras import import_extra
from fastrl._files import write_atomically
from fastrl._machine import require_memory
from fastrl._spaces import Array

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
