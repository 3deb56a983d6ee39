"""How long to train: a number of timesteps, of episodes, or whichever comes first."""

from typing import NamedTuple


class Budget(NamedTuple):
    timesteps: int | None = None
    episodes: int | None = None

    @property
    def is_set(self) -> bool:
        return self.timesteps is not None or self.episodes is not None

    @property
    def shown(self) -> tuple[str, int]:
        """The metric that a progress bar goes by, and its goal."""
        return ("timesteps", self.timesteps) if self.timesteps else ("episodes", self.episodes or 0)

    def share(self, timesteps: int, episodes: int) -> float:
        """How much of it these use up."""
        used = zip((timesteps, episodes), self, strict=True)
        return max(count / limit for count, limit in used if limit is not None)

    def spent_by(self, timesteps: int, episodes: int) -> str | None:
        """The setting whose limit these reach, if any."""
        used = zip(self._fields, (timesteps, episodes), self, strict=True)
        return next(
            (f"total_{name}" for name, count, limit in used if limit and count >= limit), None
        )

    def less(self, timesteps: int, episodes: int) -> "Budget":
        used = zip((timesteps, episodes), self, strict=True)
        return Budget(*(None if limit is None else limit - count for count, limit in used))

    def __str__(self) -> str:
        limits = zip(self, ("steps", "episodes"), strict=True)
        return " or ".join(f"{limit:,} {unit}" for limit, unit in limits if limit is not None)
