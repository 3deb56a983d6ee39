"""The values of the setting `env_wrapper`, and the ways in which they can be written.

Nothing here imports a module or runs any code. A file stores each wrapper as text such as
`gymnasium.wrappers.ResizeObservation(shape=(64, 64))`, which unlike JSON keeps a tuple a tuple.
"""

import ast
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import gymnasium

from fastrl._config.files import check_limits
from fastrl._config.schedules import FUNCTION

_LONGEST_TEXT = 16_384
_CALL = re.compile(r"([\w.:]+)(\(.*\))?", re.DOTALL)
_KEYWORD = re.compile(r"(\w+)=(.*)", re.DOTALL)
_QUOTED_OR_CHARACTER = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)
_CONSTANTS = {
    "true": True,
    "false": False,
    "none": None,
    "null": None,
    "inf": math.inf,
    "infinity": math.inf,
    "nan": math.nan,
}


@dataclass(frozen=True, eq=False)
class WrapperSpec:
    """One wrapper, with the arguments that follow the environment."""

    name: str | None
    """`module.Class`, or None for a function, or a class that cannot be found by its name."""
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    target: Callable[..., Any] | None = None
    """The class or the function itself. It is None until the name has been looked up."""

    @property
    def module(self) -> str | None:
        return None if self.name is None else self.name.rpartition(".")[0]

    @property
    def label(self) -> str:
        """What messages call the wrapper."""
        return self.name or getattr(self.target, "__name__", "a function")

    @cached_property
    def _text(self) -> str:
        if self.name is None:
            return FUNCTION
        text = _format_call(self.name, self.args, self.kwargs)
        try:
            (read_back,) = _from_text(text)
        except (ValueError, TypeError, RecursionError):
            return FUNCTION
        is_exact = _format_call(self.name, read_back.args, read_back.kwargs) == text
        return text if is_exact else FUNCTION

    def __repr__(self) -> str:
        """The text that a file stores. It is the word `function` if no text can say it all."""
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WrapperSpec) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


Wrappers = tuple[WrapperSpec, ...]


def _format_call(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    arguments = [*map(repr, args), *(f"{key}={kwargs[key]!r}" for key in sorted(kwargs))]
    return f"{name}({', '.join(arguments)})" if arguments else name


def is_wrapper_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, gymnasium.Wrapper)


def _value_of(node: ast.expr) -> Any:
    """The value of a Python or a JSON literal, in which a bare word is a string."""
    match node:
        case ast.Name(id=word):
            return _CONSTANTS.get(word.lower(), word)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value_of(operand)
        case ast.List(elts=entries):
            return [_value_of(entry) for entry in entries]
        case ast.Tuple(elts=entries):
            return tuple(_value_of(entry) for entry in entries)
        case ast.Dict(keys=keys, values=values):
            return {_key_of(key): _value_of(v) for key, v in zip(keys, values, strict=True)}
        case _:
            return ast.literal_eval(node)


def _key_of(node: ast.expr | None) -> Any:
    if node is None:
        raise ValueError("a table is unpacked")
    return ast.unparse(node) if isinstance(node, ast.Attribute) else _value_of(node)


def _parse(text: str) -> ast.expr:
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, MemoryError):
        raise ValueError("it is no expression") from None


def _words(text: str) -> Iterator[str]:
    """Splits at the spaces and commas that are outside all brackets and quotes."""
    word, depth = "", 0
    for piece in _QUOTED_OR_CHARACTER.findall(text + " "):
        if piece in ("(", "[", "{"):
            depth += 1
        elif piece in (")", "]", "}"):
            depth -= 1
        if depth or not (piece.isspace() or piece == ","):
            word += piece
        elif word:
            yield word
            word = ""
    if word:
        raise ValueError("a bracket is not closed")


def _named(name: str) -> WrapperSpec:
    if name == FUNCTION:
        return WrapperSpec(None)
    parts = name.replace(":", ".", 1).split(".")  # Gymnasium's entry points are `module:Class`.
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise ValueError("it is no module.Class")
    return WrapperSpec(".".join(parts))


def _with_kwargs(spec: WrapperSpec, kwargs: Any) -> WrapperSpec:
    if not _are_kwargs(kwargs) or any(key in spec.kwargs for key in kwargs):
        raise ValueError("they are no keyword arguments, or one is given twice")
    return replace(spec, kwargs={**spec.kwargs, **kwargs})


def _are_kwargs(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(key, str) and key.isidentifier() for key in value
    )


def _from_call(word: str) -> WrapperSpec:
    if (match := _CALL.fullmatch(word)) is None:
        raise ValueError("it is neither a name nor a call")
    spec, call = _named(match[1]), _parse(f"call{match[2] or '()'}")
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise ValueError("it is more than one call")
    spec = replace(spec, args=tuple(map(_value_of, call.args)))
    for keyword in call.keywords:
        spec = _with_kwargs(spec, {keyword.arg: _value_of(keyword.value)})
    return spec


def _keyword_value(text: str) -> Any:
    """The VALUE of a word `KEY=VALUE`. As in `env_kwargs`, what is no literal is a string."""
    try:
        return _value_of(_parse(text))
    except (ValueError, TypeError):
        return text


def _from_text(text: str) -> list[WrapperSpec]:
    if len(text) > _LONGEST_TEXT:
        raise ValueError("it is too long")
    specs: list[WrapperSpec] = []
    for word in _words(text):
        if word.startswith("[") and word.endswith("]"):
            specs += _from_text(word[1:-1])
        elif word.startswith(("{", "'", '"')):
            value = _value_of(_parse(word))
            if specs and _are_kwargs(value):
                specs[-1] = _with_kwargs(specs[-1], value)
            else:
                specs += to_wrappers(value)
        elif specs and (keyword := _KEYWORD.fullmatch(word)):
            specs[-1] = _with_kwargs(specs[-1], {keyword[1]: _keyword_value(keyword[2])})
        else:
            specs.append(_from_call(word))
    for spec in specs:
        check_limits([spec.args, spec.kwargs])
    return specs


def _from_callable(target: Callable[..., Any]) -> WrapperSpec:
    if isinstance(target, partial) and not target.args:
        return _with_kwargs(_from_callable(target.func), target.keywords)
    if is_wrapper_class(target):
        module, name = target.__module__, target.__name__
        if getattr(sys.modules.get(module), name, None) is target:
            # Gymnasium moves its wrappers between the files of this package.
            if vars(gymnasium.wrappers).get(name) is target:
                module = "gymnasium.wrappers"
            return WrapperSpec(f"{module}.{name}", target=target)
    return WrapperSpec(None, target=target)


def _one_with_kwargs(wrapper: Any, kwargs: Any) -> WrapperSpec:
    (spec,) = to_wrappers(wrapper)
    return _with_kwargs(spec, {} if kwargs is None else kwargs)


def to_wrappers(value: Any) -> Wrappers:
    """Reads any form of `env_wrapper`. It raises `ValueError` or `TypeError` for an invalid one."""
    if value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null")):
        return ()
    if isinstance(value, WrapperSpec):
        return (value,)
    if isinstance(value, str):
        return tuple(_from_text(value))
    if isinstance(value, Mapping):  # The Zoo writes a wrapper with arguments as `{name: kwargs}`.
        return tuple(_one_with_kwargs(*pair) for pair in value.items())
    if isinstance(value, list | tuple):
        if len(value) == 2 and _are_kwargs(value[1]) and not isinstance(value[0], Mapping):
            return (_one_with_kwargs(*value),)
        return tuple(spec for entry in value for spec in to_wrappers(entry))
    if callable(value) and not isinstance(value, gymnasium.Env):
        return (_from_callable(value),)
    raise TypeError("it is no wrapper")
