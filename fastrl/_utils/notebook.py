"""Finds the notebook that fastrl is running in, such as Jupyter's or Colab's."""

import sys
from typing import Any


def notebook_shell() -> Any:
    """IPython's shell, if it is that of a notebook. A notebook has imported IPython already."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    is_in_terminal = type(shell).__name__ == "TerminalInteractiveShell"
    return None if is_in_terminal else shell


def notebook_display() -> Any:
    """The module `IPython.display` in a notebook, and otherwise None."""
    return None if notebook_shell() is None else sys.modules["IPython"].display
