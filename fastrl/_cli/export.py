"""`fastrl export`."""

from pathlib import Path

from fastrl._cli.commands import ExportSettings
from fastrl._errors import FastRLError
from fastrl._export import export
from fastrl._loading import load
from fastrl._run_files import find_checkpoint, run_of


def run(source: str, settings: ExportSettings) -> None:
    if settings.output is None:
        raise FastRLError("export needs a file to write: pass -o, such as -o policy.onnx")
    file = find_checkpoint(Path(source), settings.checkpoint)
    if Path(settings.output).expanduser().resolve() == file.resolve():
        raise FastRLError(f"{file} is the checkpoint itself: choose another file to write")
    export(load(file, device="cpu"), settings.output, settings.format, run_dir=run_of(Path(source)))
    print(f"wrote {settings.output}")
