"""Parses a command's flags and prints its help, with tyro, from the fields of its settings."""

import copy
import dataclasses
from collections.abc import Iterable, Sequence
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple

import tyro

from fastrl._config.fields import BOOLEAN, WRAPPERS
from fastrl._config.hints import as_flag, hint_for
from fastrl._utils.errors import FastRLError


class Positional(NamedTuple):
    """A command's positional argument. With `many`, it takes any number of words."""

    metavar: str
    help: str
    many: bool = False


def _raw_words(metavar: str, *, many: bool) -> Any:
    return tyro.constructors.PrimitiveConstructorSpec[str](
        nargs="*" if many else 1,
        metavar=metavar,
        instance_from_str=" ".join,
        is_instance=lambda value: True,
        str_from_instance=lambda value: [value],
    )


def _format_default(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "none"
    return str(value).lower()


def with_note(field: "dataclasses.Field[Any]", note: str) -> "dataclasses.Field[Any]":
    """A copy of a setting, whose help ends with `note` in place of its default."""
    noted = copy.copy(field)
    noted.metadata = MappingProxyType({**field.metadata, "note": note})
    return noted


def _tyro_field(field: "dataclasses.Field[Any]") -> tuple[str, Any, Any]:
    """The `(name, annotation, default)` from which tyro makes a setting's flag.

    tyro only collects the flag's words. The setting's `FieldType` converts them later, so that
    flags, files and Python arguments are all parsed in the same way.
    """
    field_type, letter = field.metadata["type"], field.metadata["letter"]
    default = None if field.default is dataclasses.MISSING else field.default
    shown = _format_default(default)
    note = field.metadata.get("note", f"default: {shown}")
    description = tyro.conf.arg(
        help=field.metadata["help"],
        help_behavior_hint=f"({note})",
        aliases=[f"-{letter}"] if letter else None,
    )
    if field_type is BOOLEAN:
        return field.name, Annotated[bool, description], default
    words = _raw_words(field_type.metavar, many=field_type.takes_many_words)
    return field.name, Annotated[str, words, description], shown


def _settings_named_in(
    arguments: Sequence[str], fields: dict[str, "dataclasses.Field[Any]"]
) -> list[str]:
    """The settings that have a flag in `arguments`. An unknown flag is an error.

    tyro's result cannot tell a default from a value that was passed, and only the latter may
    override a config file or a preset.
    """
    flags = {f"--{name}": name for name in fields}
    flags |= {f"--no_{n}": n for n, field in fields.items() if field.metadata["type"] is BOOLEAN}
    letters = {f"-{f.metadata['letter']}": n for n, f in fields.items() if f.metadata["letter"]}
    named = []
    for word in arguments:
        typed = word.partition("=")[0]
        if typed[:2] in letters:
            named.append(letters[typed[:2]])
        if not typed.startswith("--") or typed == "--help":
            continue
        if (name := flags.get("--" + typed[2:].replace("-", "_"))) is None:
            known = [flag.removeprefix("--") for flag in flags]
            raise FastRLError(f"unknown setting {typed}{hint_for(typed[2:], known, as_flag)}")
        named.append(name)
    return named


def _without_repeats(arguments: Sequence[str], name: str) -> list[str]:
    """Joins the words of each repetition of a flag, of which tyro would keep only the last."""
    others: list[str] = []
    words: list[str] = []
    was_passed = is_inside = False
    for word in arguments:
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") == as_flag(name):
            was_passed, is_inside = True, not equals
            words += [value] if equals else []
        elif is_inside and not word.startswith("-"):
            words.append(word)
        else:
            is_inside = False
            others.append(word)
    return [*others, as_flag(name), *words] if was_passed else others


def read_flags(
    arguments: Sequence[str],
    command: str,
    description: str,
    settings: Iterable["dataclasses.Field[Any]"],
    positional: Positional | None = None,
) -> tuple[dict[str, Any], Any]:
    """Returns the unparsed values of the flags that were passed, and the positional argument.

    For `--help` or malformed arguments, tyro prints a message and raises `SystemExit`.
    """
    fields = {field.name: field for field in settings}
    named = _settings_named_in(arguments, fields)
    for name, field in fields.items():
        if field.metadata["type"] is WRAPPERS:
            arguments = _without_repeats(arguments, name)
    members: list[Any] = [_tyro_field(field) for field in fields.values()]
    if positional is not None:
        label = tyro.conf.arg(metavar=positional.metavar, help=positional.help)
        words: Any = list[str] if positional.many else str
        members.insert(0, ("positional", Annotated[words, tyro.conf.Positional, label]))
    parser = dataclasses.make_dataclass("Flags", members)
    parsed: Any = tyro.cli(
        parser, args=arguments, prog=f"fastrl {command}", description=description
    )
    return {name: getattr(parsed, name) for name in named}, getattr(parsed, "positional", None)
