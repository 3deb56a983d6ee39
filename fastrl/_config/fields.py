"""The fields of the settings dataclasses: their types, ranges and help, and how they are parsed."""

import contextlib
import dataclasses
import json
import numbers
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fastrl._config.files import check_limits
from fastrl._config.hints import hint_for
from fastrl._config.schedules import FUNCTION, Code, Function, Linear, Schedule
from fastrl._config.wrappers import WrapperSpec, to_wrappers
from fastrl._utils.errors import FastRLError

_LARGEST_INTEGER = 2**63 - 1
_LARGEST_FLOAT32 = 3.4e38
_BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class FieldType:
    """How one type of setting is converted and checked, whether it comes from Python or from text.

    `metavar` stands for the value in `--help`, and `expected` describes valid values in error
    messages. `convert` returns the parsed value, and raises `ValueError` or `TypeError` for an
    invalid one.
    """

    metavar: str
    expected: str
    convert: Callable[[Any], Any]
    takes_many_words: bool = False
    """Whether the flag takes several command-line words, as in `--net-arch 64 64`."""
    return_type: "FieldType | None" = None
    """If the value is a schedule function, the type that the function's results must have."""

    def parse(self, name: str, value: Any) -> Any:
        try:
            parsed = self.convert(value)
        except (ValueError, TypeError, OverflowError, RecursionError):
            shown = repr(value)
            shown = shown if len(shown) <= 80 else shown[:77] + "..."
            raise FastRLError(f"{name} must be {self.expected}, not {shown}") from None
        if isinstance(parsed, Function) and self.return_type is not None:
            label = f"what the function for {name} returns"
            return replace(parsed, check=partial(self.return_type.parse, label))
        return parsed


def _require(value: Any, condition: bool) -> Any:
    """Returns `value` if `condition` holds. `FieldType.parse` gives the error its message."""
    if not condition:
        raise ValueError
    return value


def _to_float(value: Any) -> float:
    if getattr(value, "shape", None) == ():  # NumPy's and torch's scalars
        value = value.item()
    is_number = isinstance(value, numbers.Real | str) and not isinstance(value, bool)
    return float(_require(value, is_number))


def _to_integer(value: Any) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?\d+\s*", value):
        return int(value)
    real = _to_float(value)
    return int(_require(real, real.is_integer()))


def _to_lower_case(value: Any) -> str:
    return str(_require(value, isinstance(value, str))).strip().lower()


def integer(low: int, high: int = _LARGEST_INTEGER) -> FieldType:
    bounds = f"of at least {low}" if high == _LARGEST_INTEGER else f"from {low} to {high:,}"

    def convert(value: Any) -> Any:
        whole = _to_integer(value)
        return _require(whole, low <= whole <= high)

    return FieldType("INT", f"a whole number {bounds}", convert)


def number(low: float, high: float = _LARGEST_FLOAT32, *, above_low: bool = False) -> FieldType:
    bounds = f" above {low:g}" if above_low else f" of at least {low:g}"
    if low <= -_LARGEST_FLOAT32:
        bounds = ""
    if high < _LARGEST_FLOAT32:
        bounds = f" from {low:g} to {high:g}"

    def convert(value: Any) -> Any:
        real = _to_float(value)
        return _require(real, low <= real <= high and not (above_low and real == low))

    return FieldType("FLOAT", f"a finite number{bounds}", convert)


def coefficient(
    low: float, high: float = _LARGEST_FLOAT32, *, above_low: bool = False
) -> FieldType:
    """A number or a schedule.

    Even with `above_low`, a schedule may end at `low`, because training never uses the final value.
    """
    start, end = number(low, high, above_low=above_low), number(low, high)

    def convert(value: Any) -> Any:
        if isinstance(value, str | Linear) and (text := _to_lower_case(str(value))).startswith(
            "lin_"
        ):
            first, *rest = text.split("_")[1:]
            (last,) = rest or ["0"]
            return Linear(start.convert(first), end.convert(last))
        if isinstance(value, Function):
            return value
        if callable(value) or (isinstance(value, str) and value == FUNCTION):
            return Function(value if callable(value) else None)
        return start.convert(value)

    expected = f"{start.expected}, or a schedule lin_START or lin_START_END"
    return FieldType("COEF", expected, convert, return_type=end)


def choice(*names: str) -> FieldType:
    def convert(value: Any) -> Any:
        return _require(_to_lower_case(value), _to_lower_case(value) in names)

    return FieldType("{" + ",".join(names) + "}", "one of " + ", ".join(names), convert)


def optional(field_type: FieldType) -> FieldType:
    def convert(value: Any) -> Any:
        is_none = value is None or (
            isinstance(value, str) and _to_lower_case(value) in ("none", "null")
        )
        return None if is_none else field_type.convert(value)

    return replace(
        field_type,
        metavar=f"{field_type.metavar}|none",
        expected=f"{field_type.expected}, or none",
        convert=convert,
    )


def either(*field_types: FieldType) -> FieldType:
    """A type that converts a value with the first of `field_types` that accepts it."""

    def convert(value: Any) -> Any:
        for field_type in field_types[:-1]:
            with contextlib.suppress(ValueError, TypeError):
                return field_type.convert(value)
        return field_types[-1].convert(value)

    metavar = "|".join(field_type.metavar for field_type in field_types)
    expected = ", or ".join(field_type.expected for field_type in field_types)
    return replace(field_types[0], metavar=metavar, expected=expected, convert=convert)


def _to_boolean(value: Any) -> bool:
    if isinstance(value, str):
        return _BOOLEAN_WORDS[
            _require(_to_lower_case(value), _to_lower_case(value) in _BOOLEAN_WORDS)
        ]
    return bool(_require(value, value in (True, False)))


def _entries(value: Any) -> Any:
    """The entries of a list, or of text such as `[64, 64]` or `64 64`."""
    if isinstance(value, str):
        return value.strip("[]() ").replace(",", " ").split()
    return _require(value, not isinstance(value, Mapping | bytes))


def _to_sizes(value: Any) -> tuple[int, ...]:
    entries = list(_require(_entries(value), not isinstance(value, set)))
    _require(entries, len(entries) <= 1000)
    return tuple(integer(1, 2**24).convert(size) for size in entries)


def _to_names(value: Any) -> tuple[str, ...]:
    return tuple(str(_require(x, isinstance(x, str) or type(x) is int)) for x in _entries(value))


def _to_device(value: Any) -> Any:
    name = _to_lower_case(str(value))  # A torch.device prints as its name.
    return _require(name, re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", name) is not None)


def _to_literal(text: str) -> Any:
    """Reads the VALUE of `KEY=VALUE` as JSON, `True`, `False`, `None` or a float, else as text."""
    spelled = {"true": "true", "false": "false", "none": "null"}.get(text.lower(), text)
    for read in (json.loads, float):
        try:
            return read(spelled)
        except ValueError:
            continue
    return text


def _to_keywords(value: Any) -> dict[str, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
        check_limits(value)
    elif isinstance(value, str):
        # The search starts only at the first of several spaces, which keeps its time linear.
        words = re.split(r"(?<!\s)\s+(?=\w+=)", value.strip())
        pairs = (pair.split("=", 1) for pair in words if pair)
        value = {key: _to_literal(text) for key, text in pairs}
        check_limits(value)
    _require(value, isinstance(value, Mapping) and all(isinstance(key, str) for key in value))
    return dict(value)


def _to_code(value: Any) -> Code:
    if isinstance(value, Code):
        return value
    if isinstance(value, str) and value == FUNCTION:
        return Code(None)
    return Code(_require(value, callable(value)))


def _to_text(value: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return _require(value, isinstance(value, str) and value.strip() != "" and "\0" not in value)


BOOLEAN = FieldType("BOOL", "true or false", _to_boolean)
SIZES = FieldType("[INT ...]", "a list of positive layer sizes", _to_sizes, takes_many_words=True)
NAMES = FieldType("[KEY ...]", "a list of keys", _to_names, takes_many_words=True)
DEVICE = FieldType("{auto,cpu,cuda[:N]}", "auto, cpu, cuda or cuda:N", _to_device)
KEYWORDS = FieldType(
    "[KEY=VALUE ...]",
    "a table, KEY=VALUE pairs or a JSON object",
    _to_keywords,
    takes_many_words=True,
)
WRAPPERS = FieldType(
    "[MODULE.CLASS [KEY=VALUE ...] ...]",
    "one or more wrappers, each a name module.Class, alone or with literal arguments as in"
    " module.Class(key=1) or {module.Class: {key: 1}}, or in Python a class or a function",
    to_wrappers,
    takes_many_words=True,
)
CODE = FieldType("FUNCTION", "a Python function", _to_code)
FINITE = number(-_LARGEST_FLOAT32)
POSITIVE = number(0, above_low=True)
NATURAL = integer(0)
COUNT = integer(1)
FRACTION_COEF = coefficient(0, 1)
NOT_NEGATIVE_COEF = coefficient(0)
POSITIVE_COEF = coefficient(0, above_low=True)


def text(metavar: str) -> FieldType:
    return FieldType(metavar, "a non-empty string", _to_text)


def setting(
    default: Any, field_type: FieldType, help_text: str, *, letter: str | None = None
) -> Any:
    """Declares a dataclass field as a setting. `letter="o"` also gives it the short flag `-o`."""
    metadata = {"type": field_type, "help": help_text, "letter": letter}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def revised(base: type[Any], name: str, default: Any, help_text: str | None = None) -> Any:
    """Redeclares a setting of `base` in a subclass, with another default or help text."""
    metadata = base.__dataclass_fields__[name].metadata
    return setting(default, metadata["type"], help_text or metadata["help"])


def fixed(value: Any) -> Any:
    """Fixes an inherited setting at `value`, so that users of the subclass cannot set it."""
    return dataclasses.field(default=value, init=False)


def fields_of(schema: Any) -> list["dataclasses.Field[Any]"]:
    """The fields of a settings dataclass that users can set, which leaves out the `fixed` ones."""
    return [field for field in dataclasses.fields(schema) if field.init]


def parse_settings(values: Mapping[str, Any], *schemas: type[Any]) -> dict[str, Any]:
    """Checks and converts `values`, each of which must be a field of one of the dataclasses."""
    field_types = {f.name: f.metadata["type"] for schema in schemas for f in fields_of(schema)}
    for name in values:
        if name not in field_types:
            raise FastRLError(f"unknown setting {name!r}{hint_for(name, field_types)}")
    return {name: field_types[name].parse(name, value) for name, value in values.items()}


def names_of(schema: type[Any]) -> list[str]:
    return [field.name for field in fields_of(schema)]


def require_functions(settings: Any) -> None:
    """Raises an error if a setting was a Python function that was lost in saving and loading."""
    values = vars(settings).items()
    if missing := [n for n, v in values if isinstance(v, Code) and v.function is None]:
        raise FastRLError(
            f"a file cannot hold the Python function that {' and '.join(missing)} came from: to"
            f" train, give it again, as in fastrl.load(path, {missing[0]}=...)"
        )


def plain_value(value: Any) -> Any:
    """A parsed setting as a JSON value, which `parse_settings` reads back."""
    if isinstance(value, Schedule | Code | WrapperSpec):
        return str(value)
    return [plain_value(entry) for entry in value] if isinstance(value, tuple) else value


def plain_settings(settings: Any) -> dict[str, Any]:
    return {f.name: plain_value(getattr(settings, f.name)) for f in fields_of(settings)}
