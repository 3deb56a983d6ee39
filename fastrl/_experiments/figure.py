"""What the figures of `plot` and `compare` share. Importing this module needs Matplotlib."""

import io
import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from fastrl._utils.files import write_atomically
from fastrl._utils.notebook import notebook_display, notebook_shell
from fastrl._utils.text import printable

_STYLE: dict[Any, Any] = {
    # Matplotlib would otherwise read a user's text between two dollar signs as a formula.
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    # Publishers refuse the Type 3 fonts that a PDF gets by default.
    "pdf.fonttype": 42,
}


def styled(**more: Any) -> AbstractContextManager[None]:
    """`more` has other entries of `rcParams`, with an underscore for each dot."""
    own: dict[Any, Any] = {name.replace("_", "."): value for name, value in more.items()}
    return matplotlib.rc_context(_STYLE | own)


class Picture(Figure):
    """A figure that a notebook shows without the help of pyplot."""

    _shown_in_cell: int | None = None

    def _encoded(self, format_name: str) -> bytes:
        content = io.BytesIO()
        with styled():
            self.savefig(content, format=format_name)
        return content.getvalue()

    def write(self, path: Path) -> None:
        write_atomically(path, self._encoded(path.suffix.lower()[1:]))

    def _repr_png_(self) -> bytes:
        return self._encoded("png")

    def show_in_notebook(self) -> None:
        if (shell := notebook_shell()) is not None:
            bundle = {"image/png": self._repr_png_(), "text/plain": repr(self)}
            notebook_display().display(bundle, raw=True)
            self._shown_in_cell = shell.execution_count
            self.stale = False

    def _ipython_display_(self) -> None:
        """As the value of the cell that has just shown it, it must not appear a second time."""
        if (shell := notebook_shell()) is None:
            print(repr(self))
        elif self.stale or shell.execution_count != self._shown_in_cell:
            self.show_in_notebook()


def label_training_axis(axes: Any, x: str) -> None:
    axes.set_xlabel("seconds of training" if x == "seconds" else "timesteps")
    axes.set_xlim(left=0)
    if x == "timesteps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def add_legend(axes: Any, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """Each entry is a handle and its label."""
    if not entries:
        return
    # The labels are filled in afterwards, since a legend skips any that starts with "_".
    legend = axes.legend([handle for handle, _ in entries], [""] * len(entries), **options)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(textwrap.fill(printable(label), 70))
