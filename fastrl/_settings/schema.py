"""Settings are dataclass fields that carry their kind and their help text."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fastrl._errors import FastRLError, suggest
from fastrl._settings.kinds import Kind
from fastrl._settings.schedule import Code, Schedule


def setting(default: Any, kind: Kind, help_text: str, *, letter: str | None = None) -> Any:
    """`letter` gives it a short flag too."""
    metadata = {"kind": kind, "help": help_text, "letter": letter}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def revised(base: type[Any], name: str, default: Any, help_text: str | None = None) -> Any:
    """A setting of `base`, for a subclass in which it has another default."""
    metadata = base.__dataclass_fields__[name].metadata
    return setting(default, metadata["kind"], help_text or metadata["help"])


def fixed(value: Any) -> Any:
    """A setting of the base class that a subclass does not offer."""
    return dataclasses.field(default=value, init=False)


def fields_of(schema: Any) -> list["dataclasses.Field[Any]"]:
    return [field for field in dataclasses.fields(schema) if field.init]


def parse_settings(values: Mapping[str, Any], *schemas: type[Any]) -> dict[str, Any]:
    """Checks and converts `values`, each of which must be a field of one of the dataclasses."""
    kinds = {f.name: f.metadata["kind"] for schema in schemas for f in fields_of(schema)}
    for name in values:
        if name not in kinds:
            raise FastRLError(f"unknown setting {name!r}{suggest(name, kinds)}")
    return {name: kinds[name].parse(name, value) for name, value in values.items()}


def names_of(schema: type[Any]) -> list[str]:
    return [field.name for field in fields_of(schema)]


def require_functions(settings: Any) -> None:
    """Refuses to train on functions that a file could not hold."""
    values = vars(settings).items()
    if lost := [n for n, v in values if isinstance(v, Code) and v.function is None]:
        raise FastRLError(
            f"a file cannot hold the Python function that {' and '.join(lost)} came from: to train,"
            f" give it again, as in fastrl.load(path, {lost[0]}=...)"
        )


def plain_settings(settings: Any) -> dict[str, Any]:
    """A settings dataclass as JSON values, which `parse_settings` reads back."""

    def plain(value: Any) -> Any:
        if isinstance(value, Schedule | Code):
            return str(value)
        return list(value) if isinstance(value, tuple) else value

    return {f.name: plain(getattr(settings, f.name)) for f in fields_of(settings)}
