"""What a search optimises, and what its workers tell it. This module loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fastrl._experiments.search.space import Space
from fastrl._utils.errors import FastRLError


@dataclass(frozen=True)
class Problem:
    """Everything that a trial's score depends on. Trials are comparable only if this is equal."""

    algo: str
    env: str
    fixed: dict[str, Any]
    """The settings that all trials share, as JSON values."""
    space: Space
    seeds: int
    episodes: int

    def described(self) -> dict[str, str]:
        """The text that is stored with the search, so that resuming can check it."""
        values = {"algo": self.algo, "env": self.env, **self.fixed, **self.space}
        values |= {"seeds_per_trial": self.seeds, "trial_episodes": self.episodes}
        return {name: str(value) for name, value in values.items()}

    def require_same(self, stored: Mapping[str, Any], holder: str, remedy: str) -> None:
        own = self.described()
        for name in own | dict(stored):
            if own.get(name) != stored.get(name):
                theirs, ours = (values.get(name, "not given") for values in (stored, own))
                raise FastRLError(
                    f"{holder} holds another search, whose {name} is {theirs} where this one's is"
                    f" {ours}: repeat that search's flags, or {remedy}"
                )


class Facts(NamedTuple):
    """What only an agent that has been made can tell."""

    env: str
    """The id that runs, which is not the given one if that is retired."""
    pointless: set[str]
    """The settings that would have no effect, or for which the built-in range is wrong."""
    preset_timesteps: int | None
    warnings: list[str]


class TrialResult(NamedTuple):
    state: Literal["complete", "pruned", "diverged", "failed"]
    score: float
    messages: list[str]
    """Any error, and then the warnings."""
