"""Reads and writes config files: TOML, YAML and JSON."""

import io
import json
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
import yaml

from fastrl._utils.errors import FastRLError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_DEPTH = 16
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep"
# YAML's aliases let a few lines expand to billions of values, or to gigabytes of text.
_MAX_VALUES = 100_000
_MAX_CHARACTERS = 2_000_000
# Python refuses to print an integer with thousands of digits, even in an error message.
_MAX_INTEGER_BITS = 1024
_LONGEST_MESSAGE = 1000

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"\d[\d_]*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}$")
# A run of digits can match in only one way. Otherwise a long one would take quadratic time.
_MANTISSA = rf"(?:{_DIGITS}(?:\.[\d_]*)?|\.{_DIGITS})"
_FLOAT = re.compile(rf"[-+]?(?:{_MANTISSA}(?:[eE][-+]?\d+)?|\.(?:inf|Inf|INF|nan|NaN|NAN))$")


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    # Drop YAML 1.1's dates and its octal and base-60 numbers, which would misread `010` or `1:30`.
    # Plain decimal numbers, including `1e-4`, are added back below.
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [entry for entry in entries if not entry[0].endswith(("int", "float", "timestamp"))]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it sets {key} twice")
        found[key] = value
    return found


def _construct_ordered_dict(loader: Any, node: Any) -> OrderedDict[Any, Any]:
    """PyYAML writes an `OrderedDict` as the arguments of a call: one list of pairs, or none."""
    arguments = loader.construct_sequence(node, deep=True)
    pairs = arguments[0] if arguments else []
    if len(arguments) > 1 or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        line = node.start_mark.line + 1
        raise ValueError(f"the OrderedDict at line {line} must hold a list of [key, value] pairs")
    return OrderedDict(_without_repeats(pairs))


_Loader.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))
# The RL Zoo's saved files have these tags. They become plain data, so nothing is imported or run.
_Loader.add_constructor(
    _TAG + "python/object/apply:collections.OrderedDict", _construct_ordered_dict
)
_Loader.add_constructor(_TAG + "python/tuple", yaml.SafeLoader.construct_yaml_seq)
_Loader.add_multi_constructor(_TAG + "python/name:", lambda _, name, node: name)


class _Size(NamedTuple):
    """How much a YAML value holds, with its aliases expanded."""

    values: int
    characters: int

    @classmethod
    def of_event(cls, event: Any) -> "_Size":
        """Tags count too, because a `%TAG` directive lets a short one stand for a long one."""
        return cls(1, len(event.tag or "") + len(getattr(event, "value", "")))


class _OpenCollection:
    """A YAML list or mapping whose end the parser has not reached yet.

    `keys` is `None` for a list.
    """

    def __init__(self, event: Any) -> None:
        self.anchor, self.size, self.entries = event.anchor, _Size.of_event(event), 0
        self.keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None

    def add(self, event: Any, size: _Size) -> None:
        is_key = self.entries % 2 == 0 and isinstance(event, yaml.ScalarEvent)
        if self.keys is not None and is_key and event.value != "<<":
            if event.value in self.keys:
                raise ValueError(f"it sets {event.value} twice, line {event.start_mark.line + 1}")
            self.keys.add(event.value)
        self.entries += 1
        self.size = _Size(self.size.values + size.values, self.size.characters + size.characters)
        if self.size.values > _MAX_VALUES:
            raise ValueError(f"it expands to more than {_MAX_VALUES:,} values")
        if self.size.characters > _MAX_CHARACTERS:
            raise ValueError(f"it expands to more than {_MAX_CHARACTERS:,} characters")


def _check_yaml_limits(text: str) -> None:
    """Checks depth, expanded size and repeated keys, before loading builds any object."""
    sizes: dict[str | None, _Size] = {}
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
            size = sizes[event.anchor] = _Size.of_event(event)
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
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(str(error).replace('in "<unicode string>", ', "at ")) from None
    return {} if table is None else table


_MAX_FILE_BYTES = 256 << 10
_TOML_STRING_OR_COMMENT = re.compile(
    # A string that is never closed matches too, so that no text is searched twice.
    r'"""(?:\\.?|[^\\])*?(?:"{3,5}|\Z)'
    r"|'''.*?(?:'{3,5}|\Z)"
    r'|"(?:\\.|[^"\\\n])*"?'
    r"|'[^'\n]*'?"
    r"|#[^\n]*",
    re.DOTALL,
)
_LONG_DOTTED_KEY = re.compile(rf"(?:\.[ \t]*[\w-]+[ \t]*){{{_MAX_DEPTH}}}")


def _parse_toml(text: str) -> Any:
    # tomllib takes quadratic time on a key such as `a.a.a.a...`, so long ones are refused first.
    # The dots inside strings and comments do not count, but a string may be one part of a key.
    if _LONG_DOTTED_KEY.search(_TOML_STRING_OR_COMMENT.sub("x", text)):
        raise ValueError(_TOO_DEEP)
    return tomllib.loads(text)


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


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


def check_limits(value: Any, levels_left: int = _MAX_DEPTH) -> None:
    """Raises `ValueError` if parsed data is nested too deeply, or has an enormous integer."""
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise ValueError("it has a number with hundreds of digits")
    if isinstance(value, dict | list | tuple):
        if levels_left == 0:
            raise ValueError(_TOO_DEEP)
        for entry in [*value, *value.values()] if isinstance(value, dict) else value:
            check_limits(entry, levels_left - 1)


def shortened(message: object) -> str:
    """A message that quotes a file, on one line and with a readable length."""
    line = " ".join(str(message).split())
    return line if len(line) <= _LONGEST_MESSAGE else line[:_LONGEST_MESSAGE] + "..."


def read_table(path: Path) -> dict[Any, Any]:
    """Returns the file's top-level mapping. If the suffix is unknown, each format is tried.

    The mapping is an `OrderedDict` only if the file says so, as those that the RL Zoo saves do.
    """
    text, problems = _read_text(path), []
    suffix_format = _FORMATS.get(path.suffix.lower())
    for name in [suffix_format] if suffix_format else _PARSERS:
        try:
            table = _PARSERS[name](text)
            check_limits(table)
            if not isinstance(table, dict):
                raise ValueError("it must be a table of settings")
        except (ValueError, RecursionError) as error:
            cause = _TOO_DEEP if isinstance(error, RecursionError) else shortened(error)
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
