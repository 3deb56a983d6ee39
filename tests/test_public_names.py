"""What is public must keep working, so it is listed: nothing joins or leaves by accident."""

import dataclasses
import inspect
from pathlib import Path

import fastrl
from fastrl._cli.commands import COMMANDS
from fastrl._collect.base import Episode
from fastrl._config.fields import fields_of, names_of
from fastrl._config.group import GroupSettings
from fastrl._config.registry import ALGORITHM_SETTINGS
from fastrl._config.run import RunSettings, TaskSettings
from fastrl._config.search import TuneSettings
from fastrl._envs.native.gym_api import NativeVectorEnv
from fastrl._training.agents import AGENTS
from fastrl._training.callbacks import Run
from fastrl._training.evaluation import Evaluation
from fastrl.sb3._model import Model

LISTED = Path(__file__).parent / "data" / "public_names.txt"
DEFAULTS = LISTED.with_name("public_defaults.txt")
# Callers are handed these, and do not import them.
HANDED_OUT = (Episode, Evaluation, NativeVectorEnv, Run)


def parameters(function):
    names = inspect.signature(function).parameters if inspect.isroutine(function) else ()
    return [name for name in names if name != "self"]


def members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("fastrl")]
    found = {m for base in own for m in (*vars(base), *vars(base).get("__annotations__", ()))}
    for member in sorted(m for m in found if not m.startswith("_")):
        yield f"{name}.{member}", parameters(getattr(kind, member, None))


def exported(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from exported(value)
        elif inspect.isclass(value):
            yield path, parameters(value.__init__) if inspect.isfunction(value.__init__) else []
            yield from members("any agent" if value in AGENTS.values() else path, value)
        else:
            yield path, parameters(value)


def public_names():
    entries = [*exported(fastrl), *(e for kind in HANDED_OUT for e in members(kind.__name__, kind))]
    entries += [("fastrl.sb3", fastrl.sb3.__all__)]
    entries += [(f"any model.{name}", []) for name in dir(Model) if not name.startswith("_")]
    entries += [(f"settings of {algo}", names_of(s)) for algo, s in ALGORITHM_SETTINGS.items()]
    entries += [("fastrl train", names_of(TaskSettings) + names_of(RunSettings))]
    entries += [("fastrl train for a group", names_of(GroupSettings))]
    entries += [("fastrl tune", names_of(TuneSettings))]
    entries += [(f"fastrl {name}", names_of(c.settings)) for name, c in COMMANDS.items()]
    return {name: " ".join(parts) for name, parts in entries}


def test_the_public_names_are_the_listed_ones():
    lines = (line.partition(":") for line in LISTED.read_text().splitlines())
    assert public_names() == {name: parts.strip() for name, _, parts in lines}


def functions(module):
    """Every public function, constructor and method, under a name of its own."""
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from functions(value)
        elif inspect.isclass(value):
            yield from methods("any agent" if value in AGENTS.values() else path, value)
        else:
            yield path, value


def methods(name, kind):
    for member, value in inspect.getmembers(kind, inspect.isfunction):
        is_public = member == "__init__" or not member.startswith("_")
        if is_public and value.__module__.startswith("fastrl"):
            yield f"{name}.{member}", value


def public_defaults():
    """A line for each signature, with its defaults and keyword-only arguments, and each setting."""
    handed_out = [m for kind in HANDED_OUT for m in methods(kind.__name__, kind)]
    lines = set()
    for name, function in [*functions(fastrl), *(m for m in handed_out if "__" not in m[0])]:
        given = inspect.signature(function).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in given])
        lines.add(f"{name}{bare}")
    schemas = {**ALGORITHM_SETTINGS, "task": TaskSettings, "run": RunSettings}
    schemas["tune"] = TuneSettings
    for name, schema in (schemas | {n: c.settings for n, c in COMMANDS.items()}).items():
        for field in fields_of(schema):
            is_made = field.default is dataclasses.MISSING
            default = field.default_factory() if is_made else field.default
            lines.add(f"{name} {field.name}={default!r}")
    for name in set(fastrl.sb3.__all__) - {"HerReplayBuffer"}:
        for member in ("__init__", "learn", "predict"):
            given = inspect.signature(getattr(getattr(fastrl.sb3, name), member)).parameters
            bare = inspect.Signature([p.replace(annotation=p.empty) for p in given.values()])
            lines.add(f"fastrl.sb3.{name}.{member}{bare}")
    return sorted(lines)


def test_the_public_defaults_are_the_listed_ones():
    assert public_defaults() == DEFAULTS.read_text().splitlines()


def test_every_other_module_is_private():
    root = Path(fastrl.__file__).parent
    paths = (path.relative_to(root) for path in root.rglob("*.py"))
    public = {str(path) for path in paths if not any(part.startswith("_") for part in path.parts)}
    assert public == {"envs.py", "ops/reference.py"}
