"""Reads a config file with nested sections, so that no key of it can be overlooked."""

from collections.abc import Iterator, Mapping
from typing import Any

from fastrl._config.fields import FieldType
from fastrl._config.sb3_defaults import means
from fastrl._utils.errors import FastRLError


class Section:
    """A table of a file. A key is supported only if some method has taken it out."""

    def __init__(self, table: Any, path: str = "") -> None:
        if not isinstance(table, Mapping | None):
            raise FastRLError(f"{path} must be a table")
        self._left, self._path = dict(table or {}), path
        self._children: list[Section] = []
        self._reasons: dict[str, str] = {}

    def __contains__(self, key: str) -> bool:
        return self._left.get(key) is not None

    def name(self, key: str) -> str:
        return f"{self._path}.{key}" if self._path else key

    def child(self, key: str) -> "Section":
        """A section that the file lacks is empty."""
        self._children.append(Section(self._left.pop(key, None), self.name(key)))
        return self._children[-1]

    def take(self, key: str, field_type: FieldType, default: Any = None) -> Any:
        value = self._left.pop(key, None)
        return default if value is None else field_type.parse(self.name(key), value)

    def take_rest(self) -> dict[str, Any]:
        rest, self._left = self._left, {}
        return rest

    def choose(self, key: str, choices: Mapping[str, Any], default: Any = None) -> Any:
        """Translates a name. Any name that is not among `choices` is unsupported."""
        if key not in self:
            self.ignore(key)
            return default
        if (word := str(self._left[key]).strip().lower()) not in choices:
            self._reasons[key] = f"{self._left[key]} is none of {', '.join(choices)}"
            return default
        self.ignore(key)
        return choices[word]

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._left.pop(key, None)

    def allow(self, **usual: Any) -> None:
        """Takes out each of these keys if it has the one value that fastrl can honour."""
        for key, wanted in usual.items():
            value = self._left.get(key)
            if value is None or value == wanted or means(value, wanted):
                self.ignore(key)
            elif wanted is not None:
                self._reasons[key] = f"only {str(wanted).lower()} is supported"

    def refuse(self, key: str, reason: str) -> None:
        self._left[key], self._reasons[key] = None, reason

    def unsupported(self) -> Iterator[str]:
        """The keys that are left, in this section and below it, each with any reason."""
        for key in self._left:
            yield self.name(key) + (f" ({self._reasons[key]})" if key in self._reasons else "")
        for child in self._children:
            yield from child.unsupported()
