"""YAML as people mean it, within bounds: `1e-4` is a number, `010` is ten, and nothing is run."""

import re
from typing import Any

import yaml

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
