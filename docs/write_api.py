"""Writes api.md from the public docstrings: python docs/write_api.py"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import fastrl
from fastrl._collect.base import Episode
from fastrl._envs.native.gym_api import NativeVectorEnv
from fastrl._training.agent import Agent
from fastrl._training.agents import AGENTS
from fastrl._training.callbacks import Run
from fastrl._training.evaluation import Evaluation
from fastrl._training.torch_policy import TorchPolicy

PAGE = Path(__file__).with_name("api.md")
_OPENING = """# API reference

`python docs/write_api.py` writes this page from the docstrings. Everything here is public, and
keeps working in later releases. [Settings](settings.md) lists the keyword arguments of agents and
runs. `Agent`, `TorchPolicy`, `Run`, `Episode`, `Evaluation` and `NativeVectorEnv` are objects that
fastrl hands to you, and have no name to import.
"""


def _markdown(docstring: str) -> str:
    """Turns `Args:` into a list and `Returns:` into a sentence. Indented equations stay as code."""
    paragraphs = []
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading == "Args:":
            entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
            pairs = (" ".join(entry.split()).split(": ", 1) for entry in entries)
            paragraphs.append("\n".join(f"- `{names}`: {text}" for names, text in pairs))
        elif heading in ("Returns:", "Raises:"):
            paragraphs.append(f"**{heading}** {' '.join(body.split())}")
        else:
            paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def _docstring(name: str, value: Any) -> str:
    if not value.__doc__:
        raise ValueError(f"{name} is public, and needs a docstring")
    return _markdown(value.__doc__)


def _signature(name: str, function: Any) -> str:
    given = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    call = f"{name}{inspect.Signature(bare)}"
    return f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"


def _function(name: str, function: Any, level: str = "###") -> Iterator[str]:
    yield from (f"{level} {name}", _signature(name, function), _docstring(name, function))


def _attributes(kind: type) -> Iterator[tuple[str, str]]:
    """Python drops the docstring that follows an attribute, so it is read from the source."""
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        body = node.body if isinstance(node, ast.ClassDef | ast.FunctionDef) else []
        for statement, following in pairwise(body):
            text = getattr(getattr(following, "value", None), "value", None)
            is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign)
            if is_assignment and isinstance(following, ast.Expr) and isinstance(text, str):
                target = ast.unparse(statement).removeprefix("self.")
                yield re.split(r"\W", target)[0], text


def _class(name: str, kind: type, instance: str, *, is_made_by_users: bool = True) -> Iterator[str]:
    yield f"### {name}"
    if is_made_by_users and "__init__" in vars(kind):
        yield _signature(name, vars(kind)["__init__"])
    yield _docstring(name, kind)
    members = {member: value for member, value in vars(kind).items() if member[0] != "_"}
    attributes = {member: text for member, text in _attributes(kind) if member[0] != "_"}
    for member, value in members.items():
        if isinstance(value, property):
            attributes[member] = _docstring(f"{name}.{member}", value)
    if attributes:
        yield "\n".join(f"- `{instance}.{n}`: {' '.join(t.split())}" for n, t in attributes.items())
    for member, value in members.items():
        if inspect.isfunction(value):
            yield from _function(f"{instance}.{member}", value, "####")


def _sections() -> Iterator[str]:
    yield "## Agents"
    summaries = {kind.__name__: " ".join(str(kind.__doc__).split()) for kind in AGENTS.values()}
    rows = (f"| `fastrl.{name}` | {summary} |" for name, summary in summaries.items())
    yield "\n".join(["| Class | Algorithm |", "|---|---|", *rows])
    yield from _class("Agent", Agent, "agent")
    yield from _class("TorchPolicy", TorchPolicy, "module", is_made_by_users=False)

    yield "## Loading, runs, evaluation and export"
    for name in ("load", "train", "evaluate", "play", "plot", "export"):
        yield from _function(f"fastrl.{name}", getattr(fastrl, name))
    yield from _class("Evaluation", Evaluation, "evaluation", is_made_by_users=False)

    yield "## Populations"
    yield from _class("fastrl.Population", fastrl.Population, "population")

    yield "## Scripts for Stable-Baselines3"
    yield "### fastrl.sb3"
    yield _docstring("fastrl.sb3", fastrl.sb3)
    classes = ", ".join(f"`{name}`" for name in fastrl.sb3.__all__)
    yield f"It has {classes}. See [Running a script](from-stable-baselines3.md#running-a-script)."

    yield "## Callbacks"
    yield from _class("fastrl.Callback", fastrl.Callback, "callback")
    yield from _class("Run", Run, "run", is_made_by_users=False)
    yield from _class("Episode", Episode, "episode", is_made_by_users=False)

    yield "## Environments"
    yield from _class("fastrl.envs.CompiledEnv", fastrl.envs.CompiledEnv, "env")
    yield from _function("fastrl.envs.make", fastrl.envs.make)
    yield from _class("NativeVectorEnv", NativeVectorEnv, "envs", is_made_by_users=False)

    yield "## Buffers"
    yield from _class("fastrl.RolloutBuffer", fastrl.RolloutBuffer, "rollout_buffer")
    yield from _class("fastrl.ReplayBuffer", fastrl.ReplayBuffer, "replay_buffer")

    yield "## Ops"
    yield _docstring("fastrl.ops", fastrl.ops)
    for name in fastrl.ops.reference.__all__:
        yield from _function(f"fastrl.ops.{name}", getattr(fastrl.ops, name))
    yield "### fastrl.ops.reference"
    yield _docstring("fastrl.ops.reference", fastrl.ops.reference)

    yield "## Errors"
    yield "### fastrl.FastRLError"
    yield _docstring("fastrl.FastRLError", fastrl.FastRLError)


def page() -> str:
    return "\n\n".join([_OPENING.rstrip(), *_sections()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
