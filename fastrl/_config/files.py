"""Reads and writes config files: TOML, YAML and JSON."""

import codecs
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
import yaml

from fastrl._utils.errors import FastRLError

DEEPEST = 16
TOO_DEEP = f"it is nested more than {DEEPEST} deep"
# Aliases let a few lines stand for billions of values.
_MOST_VALUES = 100_000

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"\d[\d_]*"
_WHOLE = re.compile(rf"[-+]?{_DIGITS}$")
_REAL = re.compile(
    rf"[-+]?(?:(?:{_DIGITS}\.?[\d_]*|\.{_DIGITS})(?:[eE][-+]?\d+)?|\.(?:inf|Inf|INF|nan|NaN|NAN))$"
)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    # Without YAML 1.1's dates and its octal and base-60 numbers.
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [entry for entry in entries if not entry[0].endswith(("int", "float", "timestamp"))]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver(_TAG + "int", _WHOLE, list("-+0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", _REAL, list("-+.0123456789"))
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))


class _Open:
    """A list or a table whose end is still to come."""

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
        if self.size > _MOST_VALUES:
            raise ValueError(f"it stands for more than {_MOST_VALUES:,} values")


def _survey(text: str) -> None:
    """Checks depth, size and repeated keys, before anything is built."""
    sizes: dict[str | None, int] = {}
    stack: list[_Open] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Open(event))
            if len(stack) > DEEPEST:
                raise ValueError(TOO_DEEP)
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


def parse_yaml(text: str) -> Any:
    """Raises ValueError for what it cannot read."""
    try:
        _survey(text)
        table = yaml.load(text, _Loader)
    except (yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(str(error).replace('in "<unicode string>", ', "at ")) from None
    return {} if table is None else table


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
