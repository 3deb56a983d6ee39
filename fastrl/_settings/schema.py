"""Settings are dataclass fields that carry their kind and their help text."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fastrl._errors import FastRLError, suggest
from fastrl._settings.kinds import Kind
from fastrl._settings.schedule import Linear


def setting(default: Any, kind: Kind, help_text: str) -> Any:
    metadata = {"kind": kind, "help": help_text}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def parse_settings(values: Mapping[str, Any], *schemas: type[Any]) -> dict[str, Any]:
    """Checks and converts `values`, each of which must be a field of one of the dataclasses."""
    kinds = {f.name: f.metadata["kind"] for schema in schemas for f in dataclasses.fields(schema)}
    for name in values:
        if name not in kinds:
            raise FastRLError(f"unknown setting {name!r}{suggest(name, kinds)}")
    return {name: kinds[name].parse(name, value) for name, value in values.items()}


def plain_settings(settings: Any) -> dict[str, Any]:
    """A settings dataclass as JSON values, which `parse_settings` reads back."""

    def plain(value: Any) -> Any:
        if isinstance(value, Linear):
            return str(value)
        return list(value) if isinstance(value, tuple) else value

    return {f.name: plain(getattr(settings, f.name)) for f in dataclasses.fields(settings)}
