"""`fastrl export`."""

from pathlib import Path

from fastrl._cli.commands import ExportSettings
from fastrl._training.checkpoint.load import load
from fastrl._training.export import export
from fastrl._training.runs.run_dir import find_checkpoint, run_of
from fastrl._utils.errors import FastRLError


def run(source: str, settings: ExportSettings) -> None:
    if settings.output is None:
        raise FastRLError("export needs a file to write: pass -o, such as -o policy.onnx")
    file = find_checkpoint(Path(source), settings.checkpoint)
    if Path(settings.output).expanduser().resolve() == file.resolve():
        raise FastRLError(f"{file} is the checkpoint itself: choose another file to write")
    agent = load(file, device="cpu", vec_normalize=settings.vec_normalize)
    export(agent, settings.output, settings.format, run_dir=run_of(Path(source)))
    print(f"wrote {settings.output}")
