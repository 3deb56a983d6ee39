"""`fastrl plot`."""

from pathlib import Path

from fastrl._config.analysis import PlotSettings
from fastrl._experiments.curves import plot


def run(paths: list[str], settings: PlotSettings) -> None:
    s = settings
    plot(paths, s.output, x=s.x, y=s.y.split(), statistic=s.statistic, band=s.band)
    print(f"wrote {Path(s.output).expanduser()}")
