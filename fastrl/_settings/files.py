"""Settings in TOML files."""

import codecs
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fastrl._errors import FastRLError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LARGEST_FILE = 1 << 20


def read_config(path: Path) -> dict[str, Any]:
    """The file's values, not yet checked, under names in lower case with underscores."""
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        raise FastRLError(f"{path}: config files must be TOML")
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise FastRLError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _LARGEST_FILE:
        raise FastRLError(f"{path} is larger than the 1 MiB that a config file may have")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        table = tomllib.loads(content.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FastRLError(f"{path} is not valid TOML: {error}") from None

    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if name in values:
            raise FastRLError(f"{path} sets {name} twice")
        values[name] = value
    return values


def format_config(values: Mapping[str, Any]) -> str:
    """TOML has no null, so None becomes "none", and a table that holds one becomes JSON text."""

    def spelled(value: Any) -> Any:
        if value is None:
            return "none"
        try:
            tomli_w.dumps({"value": value})
        except TypeError:
            return json.dumps(value, default=str)
        return value

    return tomli_w.dumps({name: spelled(value) for name, value in values.items()})
