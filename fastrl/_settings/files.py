"""Settings in TOML, YAML and JSON files."""

import codecs
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fastrl._errors import FastRLError
from fastrl._settings.yaml_text import DEEPEST, TOO_DEEP, parse_yaml

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LARGEST_FILE = 256 << 10
# tomllib takes quadratic time over these.
_LONG_DOTTED_KEY = re.compile(
    rf"""^[ \t\[]*(?:(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*){{{DEEPEST}}}""", re.MULTILINE
)


def _parse_toml(text: str) -> Any:
    if _LONG_DOTTED_KEY.search(text):
        raise ValueError(TOO_DEEP)
    return tomllib.loads(text)


def _parse_json(text: str) -> Any:
    def table(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"it sets {key} twice")
            found[key] = value
        return found

    return json.loads(text, object_pairs_hook=table)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "JSON": _parse_json,
    "TOML": _parse_toml,
    "YAML": parse_yaml,
}
_FORMATS = {".json": "JSON", ".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise FastRLError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _LARGEST_FILE:
        raise FastRLError(f"{path} is larger than the 256 KiB that a config file may have")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise FastRLError(f"{path} is not UTF-8 text (line {line}): save it as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)


def _is_too_deep(value: Any, room: int = DEEPEST) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return room == 0 or any(_is_too_deep(entry, room - 1) for entry in inner)


def read_table(path: Path) -> dict[Any, Any]:
    """The file's content as it is. Without a known suffix, it may be in any of the formats."""
    text, problems = _read_text(path), []
    known = _FORMATS.get(path.suffix.lower())
    for name in [known] if known else _PARSERS:
        try:
            table = _PARSERS[name](text)
            if _is_too_deep(table):
                raise ValueError(TOO_DEEP)
            if not isinstance(table, dict):
                raise ValueError("it must be a table of settings")
        except (ValueError, RecursionError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else " ".join(str(error).split())
            problems.append(f"{name} ({cause})")
        else:
            if not table:
                raise FastRLError(f"{path} holds no settings")
            return table
    raise FastRLError(f"{path} is not valid {' or '.join(problems)}")


def plain_names(table: Mapping[Any, Any], source: object = "it") -> dict[str, Any]:
    """The values under names in lower case with underscores."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = str(key).strip().lower().replace("-", "_")
        if name in values:
            raise FastRLError(f"{source} sets {name} twice")
        values[name] = value
    return values


def read_config(path: Path) -> dict[str, Any]:
    """A flat file's values, not yet checked."""
    return plain_names(read_table(path), path)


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
