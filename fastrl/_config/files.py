"""Reads and writes config files: TOML, YAML and JSON."""

import io
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
import yaml

from fastrl._utils.errors import FastRLError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_DEPTH = 16
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep"
# YAML's aliases let a few lines expand to billions of values.
_MAX_VALUES = 100_000

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"\d[\d_]*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}$")
_FLOAT = re.compile(
    rf"[-+]?(?:(?:{_DIGITS}\.?[\d_]*|\.{_DIGITS})(?:[eE][-+]?\d+)?|\.(?:inf|Inf|INF|nan|NaN|NAN))$"
)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    # Drop YAML 1.1's dates and its octal and base-60 numbers, which would misread `010` or `1:30`.
    # Plain decimal numbers, including `1e-4`, are added back below.
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [entry for entry in entries if not entry[0].endswith(("int", "float", "timestamp"))]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))


class _OpenCollection:
    """A YAML list or mapping whose end the parser has not reached yet.

    `size` counts its values with aliases expanded. `keys` is `None` for a list.
    """

    def __init__(self, event: Any) -> None:
        self.anchor, self.size, self.entries = event.anchor, 1, 0
        self.keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None

    def add(self, event: Any, size: int) -> None:
        is_key = self.entries % 2 == 0 and isinstance(event, yaml.ScalarEvent)
        if self.keys is not None and is_key and event.value != "<<":
            if event.value in self.keys:
                raise ValueError(f"it sets {event.value} twice, line {event.start_mark.line + 1}")
            self.keys.add(event.value)
        self.size, self.entries = self.size + size, self.entries + 1
        if self.size > _MAX_VALUES:
            raise ValueError(f"it expands to more than {_MAX_VALUES:,} values")


def _check_yaml_limits(text: str) -> None:
    """Checks depth, expanded size and repeated keys, before loading builds any object."""
    sizes: dict[str | None, int] = {}
    stack: list[_OpenCollection] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_OpenCollection(event))
            if len(stack) > _MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            size = sizes[closed.anchor] = closed.size
        elif isinstance(event, yaml.ScalarEvent):
            size = sizes[event.anchor] = 1
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise ValueError(f"*{event.anchor} is used before it is complete")
            size = sizes[event.anchor]
        else:
            continue
        if stack:
            stack[-1].add(event, size)


def _parse_yaml(text: str) -> Any:
    """Raises `ValueError` for invalid YAML, as the JSON and TOML parsers do for their formats."""
    try:
        _check_yaml_limits(text)
        table = yaml.load(text, _Loader)
    except (yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(str(error).replace('in "<unicode string>", ', "at ")) from None
    return {} if table is None else table


_MAX_FILE_BYTES = 256 << 10
# tomllib takes quadratic time on a key such as `a.a.a.a...`, so long ones are refused first.
_LONG_DOTTED_KEY = re.compile(
    rf"""^[ \t\[]*(?:(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*){{{_MAX_DEPTH}}}""", re.MULTILINE
)


def _parse_toml(text: str) -> Any:
    if _LONG_DOTTED_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    return tomllib.loads(text)


def _parse_json(text: str) -> Any:
    def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"it sets {key} twice")
            found[key] = value
        return found

    return json.loads(text, object_pairs_hook=without_repeats)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "JSON": _parse_json,
    "TOML": _parse_toml,
    "YAML": _parse_yaml,
}
_FORMATS = {".json": "JSON", ".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FastRLError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise FastRLError(f"{path} is larger than the 256 KiB that a config file may have")
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FastRLError(f"{path} is not UTF-8 text (line {line}): save it as UTF-8") from None


def _is_too_deep(value: Any, levels_left: int = _MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels_left == 0 or any(_is_too_deep(entry, levels_left - 1) for entry in inner)


def read_table(path: Path) -> dict[Any, Any]:
    """Returns the file's top-level mapping. If the suffix is unknown, each format is tried."""
    text, problems = _read_text(path), []
    suffix_format = _FORMATS.get(path.suffix.lower())
    for name in [suffix_format] if suffix_format else _PARSERS:
        try:
            table = _PARSERS[name](text)
            if _is_too_deep(table):
                raise ValueError(_TOO_DEEP)
            if not isinstance(table, dict):
                raise ValueError("it must be a table of settings")
        except (ValueError, RecursionError) as error:
            cause = _TOO_DEEP if isinstance(error, RecursionError) else " ".join(str(error).split())
            problems.append(f"{name} ({cause})")
        else:
            if not table:
                raise FastRLError(f"{path} holds no settings")
            return table
    raise FastRLError(f"{path} is not valid {' or '.join(problems)}")


def normalize_keys(table: Mapping[Any, Any], source: object = "it") -> dict[str, Any]:
    """Rewrites each key in lower case with underscores. `source` names the table in errors."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = str(key).strip().lower().replace("-", "_")
        if name in values:
            raise FastRLError(f"{source} sets {name} twice")
        values[name] = value
    return values


def read_config(path: Path) -> dict[str, Any]:
    """Returns the settings in a config file by name, without checking their values."""
    return normalize_keys(read_table(path), path)


def format_config(values: Mapping[str, Any]) -> str:
    """Formats settings as TOML.

    TOML has no null, so `None` becomes `"none"`, and a dict that contains `None` becomes JSON text.
    """

    def to_toml(value: Any) -> Any:
        if value is None:
            return "none"
        try:
            tomli_w.dumps({"value": value})
        except TypeError:
            return json.dumps(value, default=str)
        return value

    return tomli_w.dumps({name: to_toml(value) for name, value in values.items()})
