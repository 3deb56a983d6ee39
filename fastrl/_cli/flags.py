"""A command's flags, which tyro makes from dataclasses of settings."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import tyro

from fastrl._config.fields import BOOLEAN
from fastrl._utils.errors import FastRLError, suggest


class Operand(NamedTuple):
    """What a command takes besides flags."""

    metavar: str
    help: str
    many: bool = False


def _words(metavar: str, *, many: bool) -> Any:
    return tyro.constructors.PrimitiveConstructorSpec[str](
        nargs="*" if many else 1,
        metavar=metavar,
        instance_from_str=" ".join,
        is_instance=lambda value: True,
        str_from_instance=lambda value: [value],
    )


def _shown(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()


def _flag(field: "dataclasses.Field[Any]") -> tuple[str, Any, Any]:
    """tyro only collects the words: the kinds read them, as they do for Python and for files."""
    field_type, letter = field.metadata["type"], field.metadata["letter"]
    default = None if field.default is dataclasses.MISSING else field.default
    shown, others = _shown(default), field.metadata.get("other_defaults", {})
    hint = "".join(f"; {users}: {_shown(value)}" for users, value in others.items())
    description = tyro.conf.arg(
        help=field.metadata["help"],
        help_behavior_hint=f"(default: {shown}{hint})",
        aliases=[f"-{letter}"] if letter else None,
    )
    if field_type is BOOLEAN:
        return field.name, Annotated[bool, description], default
    words = _words(field_type.metavar, many=field_type.takes_many_words)
    return field.name, Annotated[str, words, description], shown


def _named_in(arguments: Sequence[str], fields: dict[str, "dataclasses.Field[Any]"]) -> list[str]:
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
            known = [flag.replace("_", "-") for flag in flags]
            raise FastRLError(f"unknown setting {typed}{suggest(typed, known)}")
        named.append(name)
    return named


def read_flags(
    arguments: Sequence[str],
    command: str,
    description: str,
    schemas: Sequence[type],
    operand: Operand | None = None,
) -> tuple[dict[str, Any], Any]:
    """The settings that the arguments name, not yet checked, and the operand."""
    fields = {field.name: field for schema in schemas for field in dataclasses.fields(schema)}
    named = _named_in(arguments, fields)
    members: list[Any] = [_flag(field) for field in fields.values()]
    if operand is not None:
        label = tyro.conf.arg(metavar=operand.metavar, help=operand.help)
        words: Any = list[str] if operand.many else str
        members.insert(0, ("operand", Annotated[words, tyro.conf.Positional, label]))
    parser = dataclasses.make_dataclass("Flags", members)
    parsed: Any = tyro.cli(
        parser, args=arguments, prog=f"fastrl {command}", description=description
    )
    return {name: getattr(parsed, name) for name in named}, getattr(parsed, "operand", None)
