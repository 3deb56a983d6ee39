"""Running the command line in tests."""

import json
import sys
from pathlib import Path

from fastrl._cli.main import main

COMMAND = [sys.executable, "-m", "fastrl"]
QUICK = "--n-envs 2 --n-steps 64 --total-timesteps 256 --eval-episodes 2"


def fastrl_command(arguments):
    return main(arguments.split())


def train(flags):
    return fastrl_command(f"train {flags}")


def refusal(arguments, capsys):
    """The one line that a wrong call gets."""
    capsys.readouterr()
    assert fastrl_command(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def read_json(path):
    return json.loads(Path(path).read_text())


def read_rows(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
