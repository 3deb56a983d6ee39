"""A search space: how it is read and checked, and how a trial's settings are drawn from it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastrl._config.base import MACHINE_SETTINGS
from fastrl._config.fields import (
    BOOLEAN,
    FINITE,
    POSITIVE,
    optional,
    parse_settings,
    plain_value,
    setting,
)
from fastrl._config.files import normalize_keys, read_config, shortened
from fastrl._config.registry import parse_for
from fastrl._utils.errors import FastRLError

if TYPE_CHECKING:
    from optuna import Trial

# A search chooses the seeds itself, and a wrapper's name would import a module.
_NOT_SEARCHABLE = ("algo", "env", "seed", "env_wrapper", *MACHINE_SETTINGS)
_SCALES = ("log", "step", "power_of_two", "near_one")


def _rounded(value: float) -> float:
    """More digits would only make `best.toml` harder to read."""
    return float(f"{value:.3g}")


@dataclass(frozen=True)
class Choices:
    values: list[Any]

    def suggest(self, trial: "Trial", name: str) -> Any:
        # Optuna's storages hold only scalars, so a list or a table goes by its text.
        keys = [json.dumps(v) if isinstance(v, list | dict) else v for v in self.values]
        return self.values[keys.index(trial.suggest_categorical(name, keys))]

    def __str__(self) -> str:
        return " or ".join(map(str, self.values))


@dataclass(frozen=True, kw_only=True)
class Range:
    low: float = setting(0.0, FINITE, "The lowest value.")
    high: float = setting(0.0, FINITE, "The highest value.")
    log: bool = setting(False, BOOLEAN, "Search the logarithm of the value.")
    step: float | None = setting(None, optional(POSITIVE), "The distance between two values.")
    power_of_two: bool = setting(False, BOOLEAN, "Search only the powers of two.")
    near_one: bool = setting(False, BOOLEAN, "Search the logarithm of 1 minus the value.")
    decay: bool = setting(False, BOOLEAN, "The value starts a schedule that falls to 0.")

    def _draw(self, trial: "Trial", name: str) -> float:
        low, high = self.low, self.high
        if self.power_of_two:
            exponents = (round(math.log2(low)), round(math.log2(high)))
            return type(low)(2 ** trial.suggest_int(f"log2({name})", *exponents))
        if self.near_one:
            distance = trial.suggest_float(f"1 - {name}", 1 - high, 1 - low, log=True)
            return round(1 - _rounded(distance), 15)
        if isinstance(low, int):
            return trial.suggest_int(name, low, int(high), step=int(self.step or 1), log=self.log)
        value = trial.suggest_float(name, low, high, step=self.step, log=self.log)
        if self.step is not None:
            return float(f"{value:.12g}")
        # Three digits would leave few values in a narrow range.
        is_narrow = high - low < 0.2 * max(abs(low), abs(high))
        return value if is_narrow else _rounded(value)

    def suggest(self, trial: "Trial", name: str) -> Any:
        value = min(max(self._draw(trial, name), self.low), self.high)
        return f"lin_{value}" if self.decay else value

    def __str__(self) -> str:
        words = [f"{self.low} to {self.high}", *([f"step {self.step:g}"] if self.step else [])]
        words += [n for n in ("log", "power_of_two", "near_one", "decay") if getattr(self, n)]
        return ", ".join(words)


Space = dict[str, Choices | Range]


def _parse_value(algo: str, name: str, value: Any) -> Any:
    return plain_value(parse_for(algo, {name: value})[name])


def _parse_range(algo: str, name: str, table: Mapping[str, Any]) -> Range:
    if "low" not in table or "high" not in table:
        raise FastRLError("a table needs either low and high, or choices")
    given = parse_settings(table, Range)
    # The setting's own type says whether the range is one of whole numbers.
    low, high = (_parse_value(algo, name, given[end]) for end in ("low", "high"))
    if type(low) not in (int, float):
        raise FastRLError("it is no number, so give a list of choices in place of a range")
    found = Range(**given | {"low": low, "high": high})
    if low > high:
        raise FastRLError(f"low ({low}) is above high ({high})")
    if len(scales := [scale for scale in _SCALES if getattr(found, scale)]) > 1:
        raise FastRLError(f"{' and '.join(scales)} cannot go together")
    if found.log and low <= 0:
        raise FastRLError(f"log needs a low above 0, not {low}")
    if found.near_one and (high >= 1 or isinstance(low, int)):
        raise FastRLError(f"near_one needs fractions, with a high below 1, not {high}")
    if found.power_of_two and any(math.frexp(end)[0] != 0.5 for end in (low, high)):
        raise FastRLError(f"with power_of_two, {low} and {high} must be powers of two")
    if found.step is not None:
        steps = (high - low) / found.step
        is_whole = isinstance(low, float) or found.step.is_integer()
        if not (is_whole and math.isfinite(steps) and math.isclose(steps, round(steps))):
            raise FastRLError(f"steps of {found.step:g} do not lead from {low} to {high}")
    if found.decay:
        _parse_value(algo, name, f"lin_{high}")
    return found


def _parse_dimension(algo: str, name: str, given: Any) -> Choices | Range:
    if name in _NOT_SEARCHABLE:
        raise FastRLError("it cannot be searched, so give it as a flag")
    if isinstance(given, Mapping):
        table = normalize_keys(given)
        if "choices" not in table:
            return _parse_range(algo, name, table)
        if len(table) > 1:
            raise FastRLError("a table with choices takes no other key")
        given = table["choices"]
    listed = given if isinstance(given, list) else [given]
    if not listed:
        raise FastRLError("its list of choices is empty")
    if name.endswith("net_arch") and any(type(choice) is int for choice in listed):
        raise FastRLError("each choice is a list of layer sizes, as in [[64, 64], [256, 256]]")
    values = [_parse_value(algo, name, choice) for choice in listed]
    try:
        json.dumps(values, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise FastRLError(f"its choices must be plain data: {error}") from None
    return Choices(values)


def parse_space(algo: str, table: Mapping[str, Any]) -> Space:
    """Checks every choice and both ends of every range, so that no trial finds a typing error."""
    space = {}
    for name, given in table.items():
        try:
            space[name] = _parse_dimension(algo, name, given)
        except FastRLError as error:
            raise FastRLError(f"{name}: {error}") from None
    return space


def read_space(algo: str, path: Path) -> Space:
    table = read_config(path)
    try:
        return parse_space(algo, table)
    except FastRLError as error:
        raise FastRLError(f"{path}, {shortened(error)}") from None
