"""Coefficients that may change as training goes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, overload

FUNCTION = "function"


@dataclass(frozen=True)
class Linear:
    start: float
    end: float

    def __call__(self, progress: float) -> float:
        return self.end if progress >= 1 else self.start + (self.end - self.start) * progress

    def __str__(self) -> str:
        return f"lin_{self.start!r}" + (f"_{self.end!r}" if self.end else "")


@dataclass(frozen=True)
class Code:
    """A caller's function. A file holds only the word for it, so after loading there is none."""

    function: Callable[..., Any] | None

    def __str__(self) -> str:
        return FUNCTION


@dataclass(frozen=True)
class Function(Code):
    """Of the progress that remains, from 1 to 0, as in Stable-Baselines3."""

    check: Callable[[Any], float] = float

    def __call__(self, progress: float) -> float:
        assert self.function is not None
        return self.check(self.function(1 - progress))


Schedule = Linear | Function
Coefficient = float | Schedule


@overload
def value_at(coefficient: Coefficient, progress: float) -> float: ...
@overload
def value_at(coefficient: Coefficient | None, progress: float) -> float | None: ...
def value_at(coefficient: Coefficient | None, progress: float) -> float | None:
    """The value once the fraction `progress`, from 0 to 1, of the steps is done."""
    return coefficient(progress) if isinstance(coefficient, Schedule) else coefficient
