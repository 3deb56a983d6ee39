"""Writes settings.md from the dataclasses: python docs/write_settings.py"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastrl._config.fields import fields_of, names_of
from fastrl._config.registry import ALGORITHM_SETTINGS, ANY_ALGORITHM
from fastrl._config.run import RunSettings, TaskSettings

PAGE = Path(__file__).with_name("settings.md")
_OPENING = """# Settings

`python docs/write_settings.py` writes this page from the code. Each setting has one name in Python,
in a [config file](config-files.md) and, with dashes or underscores, on the command line. A `COEF`
is a number or a [schedule](training.md#schedules). Brackets name the algorithms that have a
setting, unless all do. [Presets](training.md#settings) override these defaults.
"""


def _shown(value: Any) -> str:
    is_unset = value is None or value is dataclasses.MISSING
    return "none" if is_unset else str(list(value) if isinstance(value, tuple) else value).lower()


def _table(title: str, fields: list[Any]) -> Iterator[str]:
    yield f"## {title}\n\n| Name | Takes | Default | Meaning |\n|---|---|---|---|"
    for field in fields:
        others = field.metadata.get("other_defaults", {}).items()
        default = "; ".join([_shown(field.default), *(f"{n}: {_shown(v)}" for n, v in others)])
        takes = field.metadata["type"].metavar.replace("|", r"\|")
        yield f"| `{field.name}` | `{takes}` | {default} | {field.metadata['help']} |"
    yield ""


def page() -> str:
    common = set.intersection(*(set(names_of(schema)) for schema in ALGORITHM_SETTINGS.values()))
    fields = fields_of(ANY_ALGORITHM)
    tables = {
        "Of a run": fields_of(TaskSettings) + fields_of(RunSettings),
        "Of every agent": [field for field in fields if field.name in common],
        "Of some algorithms": [field for field in fields if field.name not in common],
    }
    return "\n".join([_OPENING, *(line for table in tables.items() for line in _table(*table))])


if __name__ == "__main__":
    PAGE.write_text(page())
