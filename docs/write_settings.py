"""Writes settings.md from the dataclasses: python docs/write_settings.py"""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any

from fastrl._config.fields import fields_of
from fastrl._config.group import GroupSettings
from fastrl._config.registry import ALGORITHM_SETTINGS, ANY_ALGORITHM, FIELDS_BY_NAME
from fastrl._config.run import RunSettings, TaskSettings

PAGE = Path(__file__).with_name("settings.md")
_OPENING = """# Settings

This page lists every setting. A setting has the same name in Python, in a
[config file](config-files.md) and on the command line, where you may write dashes for the
underscores. `fastrl train --algo NAME --help` lists the settings of one algorithm.

- A [preset](training.md#settings) overrides the defaults below, and a value that you pass overrides
  both. Where algorithms have different defaults, the first default holds for those not named.
- A `COEF` is a number or a [schedule](training.md#schedules).
- `none` is `None` in Python.
- On the command line, `--NAME` turns a `BOOL` on, and `--no-NAME` turns it off.
- A description that starts with algorithms in brackets applies only to those algorithms.

`python docs/write_settings.py` generates this page from the code.
"""


def _format_default(field: Any) -> str:
    value = field.default
    if value is None or value is dataclasses.MISSING:
        return "`none`"
    return f"`{list(value) if isinstance(value, tuple) else value}`".lower()


def _row(field: Any, default: str, description: str) -> str:
    takes = field.metadata["type"].metavar.replace("|", r"\|")
    return f"| `{field.name}` | `{takes}` | {default} | {description} |"


def _agent_row(field: Any) -> str:
    """One setting's row, with each default and each description that some algorithm gives it."""
    algos_by_default, algos_by_help = defaultdict(list), defaultdict(list)
    for algo, version in FIELDS_BY_NAME[field.name].items():
        algos_by_default[_format_default(version)].append(algo)
        algos_by_help[version.metadata["help"]].append(algo)
    first, *others = algos_by_default
    defaults = [first, *(f"{', '.join(algos_by_default[other])}: {other}" for other in others)]
    descriptions = [
        text if len(algos) == len(ALGORITHM_SETTINGS) else f"[{', '.join(algos)}] {text}"
        for text, algos in algos_by_help.items()
    ]
    return _row(field, "<br>".join(defaults), "<br>".join(descriptions))


def _table(title: str, rows: list[str]) -> str:
    header = ["| Name | Values | Default | Description |", "|---|---|---|---|"]
    return "\n".join([f"## {title}\n", *header, *rows, ""])


def page() -> str:
    run_fields = fields_of(TaskSettings) + fields_of(GroupSettings) + fields_of(RunSettings)
    run_rows = [_row(field, _format_default(field), field.metadata["help"]) for field in run_fields]
    common_rows, other_rows = [], []
    for field in fields_of(ANY_ALGORITHM):
        if len(FIELDS_BY_NAME[field.name]) == len(ALGORITHM_SETTINGS):
            common_rows.append(_agent_row(field))
        else:
            other_rows.append(_agent_row(field))
    tables = [
        _table("Run settings", run_rows),
        _table("Settings that every algorithm has", common_rows),
        _table("Settings that only some algorithms have", other_rows),
    ]
    return "\n".join([_OPENING, *tables])


if __name__ == "__main__":
    PAGE.write_text(page())
