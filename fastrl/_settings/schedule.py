"""Coefficients that may change as training goes."""

from dataclasses import dataclass
from typing import overload


@dataclass(frozen=True)
class Linear:
    start: float
    end: float

    def __str__(self) -> str:
        return f"lin_{self.start!r}" + (f"_{self.end!r}" if self.end else "")


Coefficient = float | Linear


@overload
def value_at(coefficient: Coefficient, progress: float) -> float: ...
@overload
def value_at(coefficient: Coefficient | None, progress: float) -> float | None: ...
def value_at(coefficient: Coefficient | None, progress: float) -> float | None:
    """The value once the fraction `progress`, from 0 to 1, of the steps is done."""
    if not isinstance(coefficient, Linear):
        return coefficient
    start, end = coefficient.start, coefficient.end
    return end if progress >= 1 else start + (end - start) * progress
