"""`fastrl train`'s flags, which tyro makes from the settings' dataclasses."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from fastrl._errors import FastRLError, suggest
from fastrl._settings.files import read_config
from fastrl._settings.kinds import BOOLEAN, text
from fastrl._settings.run import ALGORITHM_SETTINGS, RunSettings
from fastrl._settings.schema import parse_settings, setting

_DESCRIPTION = """Train an agent and write a run folder.

A flag overrides the config file, which overrides the environment's preset, which overrides the
defaults below. A COEF is a number, or a linear schedule: lin_START (to 0) or lin_START_END."""


@dataclasses.dataclass
class _ConfigFlag:
    config: str | None = setting(None, text("FILE"), "A TOML file of these settings.")


def _flag(field: "dataclasses.Field[Any]") -> tuple[str, Any, Any]:
    """tyro only collects the words: the kinds read them, as they do for Python and for files."""
    kind = field.metadata["kind"]
    default = None if field.default is dataclasses.MISSING else field.default
    shown = " ".join(map(str, default)) if isinstance(default, tuple) else str(default).lower()
    help_text = tyro.conf.arg(help=field.metadata["help"], help_behavior_hint=f"(default: {shown})")
    if kind is BOOLEAN:
        return field.name, Annotated[bool, help_text], default
    words = tyro.constructors.PrimitiveConstructorSpec[str](
        nargs="*" if kind.takes_many_words else 1,
        metavar=kind.metavar,
        instance_from_str=" ".join,
        is_instance=lambda value: True,
        str_from_instance=lambda value: [value],
    )
    return field.name, Annotated[str, words, help_text], shown


def _typed_settings(arguments: Sequence[str], schemas: Sequence[type]) -> dict[str, Any]:
    """The settings that the arguments name, not yet checked."""
    fields = {field.name: field for schema in schemas for field in dataclasses.fields(schema)}
    flags = {f"--{name}": name for name in fields}
    flags |= {f"--no_{n}": n for n, field in fields.items() if field.metadata["kind"] is BOOLEAN}
    named = []
    for word in arguments:
        typed = word.partition("=")[0]
        if not typed.startswith("--") or typed == "--help":
            continue
        if (name := flags.get("--" + typed[2:].replace("-", "_"))) is None:
            known = [flag.replace("_", "-") for flag in flags]
            raise FastRLError(f"unknown setting {typed}{suggest(typed, known)}")
        named.append(name)
    parser = dataclasses.make_dataclass("Train", [_flag(field) for field in fields.values()])
    parsed: Any = tyro.cli(parser, args=arguments, prog="fastrl train", description=_DESCRIPTION)
    return {name: getattr(parsed, name) for name in named}


def read_train_flags(arguments: Sequence[str]) -> tuple[RunSettings, dict[str, Any]]:
    """The run's own settings, and those that flags or the config file give the agent."""
    values = _typed_settings(arguments, (RunSettings, _ConfigFlag, *ALGORITHM_SETTINGS.values()))
    if "config" in values:
        path = Path(values.pop("config"))
        from_file = read_config(path)
        try:
            parse_settings(from_file, RunSettings, *ALGORITHM_SETTINGS.values())
        except FastRLError as error:
            raise FastRLError(f"{path}: {error}") from None
        values = from_file | values
    run_names = values.keys() & {field.name for field in dataclasses.fields(RunSettings)}
    run = RunSettings(**parse_settings({name: values.pop(name) for name in run_names}, RunSettings))
    settings = parse_settings(values, ALGORITHM_SETTINGS[run.algo])
    if run.env is None:
        raise FastRLError("train needs an environment: pass --env, such as --env CartPole-v1")
    return run, settings
