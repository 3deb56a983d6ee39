"""Running the command line in tests."""

import csv
import json
import sys
from pathlib import Path

from safetensors.torch import load_file

from fastrl._cli.main import main

from support.toy_envs import same_tensors

COMMAND = [sys.executable, "-m", "fastrl"]
QUICK = "--n-envs 2 --n-steps 64 --total-timesteps 256 --eval-episodes 2"


def fastrl_command(arguments):
    return main(arguments.split())


def train(flags):
    return fastrl_command(f"train {flags}")


def refusal(arguments, capsys):
    """Returns the one-line error that a wrong call prints."""
    capsys.readouterr()
    assert fastrl_command(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def read_json(path):
    return json.loads(Path(path).read_text())


def read_rows(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def untimed(report):
    return {name: value for name, value in report.items() if "second" not in name}


def assert_same_run(run, other):
    for name in ("last", "best"):
        files = (load_file(f"{r}/checkpoints/{name}.safetensors") for r in (run, other))
        assert same_tensors(*files)
    assert [*map(untimed, read_rows(run))] == [*map(untimed, read_rows(other))]
    with Path(run, "progress.csv").open() as table:
        steps = [int(row["time/total_timesteps"]) for row in csv.DictReader(table)]
    assert steps == [row["timesteps"] for row in read_rows(other)]
