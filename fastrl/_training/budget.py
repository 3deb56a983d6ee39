"""How far a call of `learn` has got in its budget, and the warnings about that budget."""

from fastrl._collect.base import RolloutCounters
from fastrl._config.base import AgentSettings
from fastrl._config.on_policy import OnPolicySettings
from fastrl._config.schedules import Budget
from fastrl._utils.errors import log

# Training that passes its budget by more than this share gets a warning.
_TOLERATED_OVERSHOOT = 0.1


class Progress:
    """Where one call of `learn` stands in its budget, and in the schedules.

    Schedules span the agent's `total` budget if it has one, and otherwise this call's `budget`.
    """

    def __init__(self, budget: Budget, total: Budget, counters: RolloutCounters) -> None:
        self._budget, self._counters, self._start = budget, counters, counters.counts
        self._span, self._origin = (total, (0, 0)) if total.is_set else (budget, self._start)

    def _since(self, origin: tuple[int, int]) -> tuple[int, int]:
        return self._counters.timesteps - origin[0], self._counters.episodes - origin[1]

    @property
    def used(self) -> tuple[int, int]:
        """The timesteps and the episodes of this call so far."""
        return self._since(self._start)

    @property
    def left(self) -> Budget:
        return self._budget.less(*self.used)

    @property
    def is_over(self) -> bool:
        return self._budget.spent_by(*self.used) is not None

    def fraction(self, uncounted_timesteps: int = 0) -> float:
        """From 0 to 1. It is read before collecting, so that the last update's rate is not zero."""
        timesteps, episodes = self._since(self._origin)
        return min(self._span.share(timesteps + uncounted_timesteps, episodes), 1.0)


def warn_of_rounding(budget: Budget, samples: int, counters: RolloutCounters) -> int | None:
    """`samples` is a rollout's size. Returns the timesteps that it has announced, if it has."""
    timesteps = budget.timesteps
    if not (timesteps and timesteps % samples):
        return None
    unit = "more timesteps" if counters.timesteps else "timesteps"
    rounded = timesteps + -timesteps % samples
    log.warning(
        f"{timesteps:,} {unit} are rounded up to {rounded:,}, a whole number of"
        f" {samples:,}-step rollouts"
    )
    return rounded


def warn_of_overshoot(
    s: AgentSettings,
    budget: Budget,
    used: tuple[int, int],
    rounded_timesteps: int | None,
    counters: RolloutCounters,
) -> None:
    """This covers what cannot be known beforehand, such as the lengths of whole episodes."""
    expected = (rounded_timesteps or budget.timesteps, budget.episodes)
    for unit, asked, limit, count in zip(budget._fields, budget, expected, used, strict=True):
        if not (asked and limit and count > (1 + _TOLERATED_OVERSHOOT) * limit):
            continue
        sizes = ["n_envs"]
        if isinstance(s, OnPolicySettings):
            sizes = ["batch_episodes"] if s.batch_episodes else ["n_steps", "n_envs"]
            if s.warmup_episodes and used == counters.counts:
                sizes.append("warmup_episodes")
        log.warning(
            f"training took {count:,} {unit}, {count / asked - 1:.0%} more than the {asked:,}"
            f" asked for, since it stops only after a whole rollout. To stop closer to the"
            f" budget, lower {' or '.join(sizes)}"
        )


def warn_of_ended_schedules(
    s: AgentSettings, budget: Budget, scheduled: list[str], counters: RolloutCounters
) -> None:
    left = s.budget.less(*counters.counts)
    for unit, asked, room, total in zip(budget._fields, budget, left, s.budget, strict=True):
        if asked and room is not None and asked > room and scheduled:
            log.warning(
                f"past total_{unit} ({total:,}), these stay at the end of their schedules:"
                f" {', '.join(scheduled)}"
            )
