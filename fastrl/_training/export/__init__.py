"""Exports an agent to the formats of other programs."""

import os
from pathlib import Path

from fastrl._config.fields import choice
from fastrl._training.agent import Agent, internals_of
from fastrl._training.export.arrays import to_mat, to_npz
from fastrl._training.export.c_header import to_c
from fastrl._training.export.onnx_model import to_onnx
from fastrl._training.runs.run_dir import read_metrics
from fastrl._utils.errors import FastRLError
from fastrl._utils.files import write_atomically

_FORMATS_BY_SUFFIX = {"onnx": "onnx", "h": "c", "npz": "npz", "mat": "mat"}


def export(
    agent: Agent,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    run_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Writes the policy as ONNX or a C header, or its weights and settings as .npz or .mat.

    Args:
        agent: a fastrl agent.
        path: the file to write.
        format: `onnx`, `c`, `npz` or `mat`. None goes by the path's suffix, where `.h` is `c`.
        run_dir: a run folder whose metrics an .npz or .mat file should hold as well.
    """
    internals = internals_of(agent)
    target = Path(path).expanduser()
    suffix = target.suffix.lower()[1:]
    implied = _FORMATS_BY_SUFFIX.get(suffix)
    if format is None and implied is None:
        raise FastRLError(f"{target} does not end in .onnx, .h, .npz or .mat, so name a format")
    format = choice(*_FORMATS_BY_SUFFIX.values()).parse("format", format or implied)
    if implied not in (None, format):
        raise FastRLError(f"the format is {format}, but {target} ends in .{suffix}")
    if format == "onnx":
        content = to_onnx(internals)
    elif format == "c":
        content = to_c(internals)
    else:
        reports = [] if run_dir is None else read_metrics(Path(run_dir).expanduser())
        content = (to_npz if format == "npz" else to_mat)(internals, reports)
    write_atomically(target, content)
