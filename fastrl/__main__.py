import os
import sys


def _forget_working_directory_in_a_run() -> None:
    """`python -m` searches it first, so a downloaded run's `torch.py` would pass for torch."""
    if sys.path[:1] != [os.getcwd()]:
        return
    del sys.path[0]  # This comes first, since the check needs imports of its own.
    from fastrl._cli.env_modules import works_inside_a_run

    if not works_inside_a_run():
        sys.path.insert(0, os.getcwd())


_forget_working_directory_in_a_run()

from fastrl._cli.main import main  # noqa: E402

sys.exit(main())
