"""`fastrl play`."""

import os
from pathlib import Path

from fastrl._cli.commands import PlaySettings
from fastrl._cli.load_agent import load_with_env
from fastrl._training.play import play, require_display


def run(source: str, settings: PlaySettings) -> None:
    if settings.video is None:
        require_display("--video out.gif")
    else:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    result = play(
        load_with_env(Path(source), settings),
        episodes=settings.episodes,
        video=settings.video,
        seed=settings.seed,
        deterministic=settings.deterministic,
    )
    for number, (total, length) in enumerate(zip(result.returns, result.lengths, strict=True), 1):
        print(f"episode {number}: return {total:.1f} in {length:,} steps")
    if settings.video is not None:
        print(f"wrote {settings.video}")
