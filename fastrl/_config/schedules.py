"""How long training lasts, and the coefficients that change over that time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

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
    """A setting whose value is a Python function.

    A file stores only the word `function` for it, so `function` is `None` after loading.
    """

    function: Callable[..., Any] | None

    def __str__(self) -> str:
        return FUNCTION


@dataclass(frozen=True)
class Function(Code):
    """A user's function of the remaining progress, from 1 to 0, as in Stable-Baselines3."""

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


class Budget(NamedTuple):
    """The limits on the length of training, which ends at whichever limit it reaches first."""

    timesteps: int | None = None
    episodes: int | None = None

    @property
    def is_set(self) -> bool:
        return self.timesteps is not None or self.episodes is not None

    @property
    def shown(self) -> tuple[str, int]:
        """The metric that the progress bar shows, and the value at which the bar is full."""
        return ("timesteps", self.timesteps) if self.timesteps else ("episodes", self.episodes or 0)

    def share(self, timesteps: int, episodes: int) -> float:
        """The fraction of the budget that these counts use, by whichever limit is nearer."""
        used = zip((timesteps, episodes), self, strict=True)
        return max(count / limit for count, limit in used if limit is not None)

    def spent_by(self, timesteps: int, episodes: int) -> str | None:
        """The name of the setting whose limit these counts have reached, or `None`."""
        used = zip(self._fields, (timesteps, episodes), self, strict=True)
        for name, count, limit in used:
            if limit and count >= limit:
                return f"total_{name}"
        return None

    def less(self, timesteps: int, episodes: int) -> "Budget":
        """The budget that remains after these counts."""
        used = zip((timesteps, episodes), self, strict=True)
        return Budget(*(None if limit is None else limit - count for count, limit in used))

    def __str__(self) -> str:
        limits = zip(self, ("steps", "episodes"), strict=True)
        return " or ".join(f"{limit:,} {unit}" for limit, unit in limits if limit is not None)
