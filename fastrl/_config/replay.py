"""The settings of prioritised replay and of hindsight experience replay (HER)."""

from dataclasses import dataclass

from fastrl._config.base import AgentSettings
from fastrl._config.fields import BOOLEAN, COUNT, FRACTION_COEF, choice, number, optional, setting
from fastrl._config.schedules import Coefficient, Linear
from fastrl._utils.errors import FastRLError

GOAL_STRATEGIES = ("future", "final", "episode")
"""They are in the order of `GoalStrategy` in csrc/replay/hindsight.h."""
_USUAL_BETA = Linear(0.4, 1.0)


@dataclass(frozen=True, kw_only=True)
class TransitionReplaySettings(AgentSettings):
    """How an algorithm that replays single transitions draws them."""

    n_steps: int = setting(
        1, COUNT, "The number of rewards that the n-step TD target sums before it bootstraps."
    )
    prioritized_replay: bool = setting(
        False, BOOLEAN, "Replay a transition more often the larger its latest TD error was."
    )
    prioritized_replay_alpha: float = setting(
        0.6,
        number(0, 1),
        "Prioritised replay draws a transition in proportion to its TD error to this power. 0"
        " draws uniformly.",
    )
    prioritized_replay_beta: Coefficient | None = setting(
        None,
        optional(FRACTION_COEF),
        "The exponent of prioritised replay's importance weights, where 1 removes all of its bias."
        " By default, it rises from 0.4 to 1 during training.",
    )
    her: str | None = setting(
        None,
        optional(choice(*GOAL_STRATEGIES)),
        "Hindsight experience replay: also replay transitions as if their goal had been one that"
        " was achieved later in the episode (`future`), at its end (`final`) or anywhere in it"
        " (`episode`).",
    )
    n_sampled_goal: int = setting(
        4,
        COUNT,
        "With `her`, the number of relabelled transitions in a minibatch for each real one.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # As the field's default, the schedule would also count as one with uniform replay.
        if self.prioritized_replay and self.prioritized_replay_beta is None:
            object.__setattr__(self, "prioritized_replay_beta", _USUAL_BETA)
        if self.her is not None:
            self._require_relabelling_is_sound()

    def _require_relabelling_is_sound(self) -> None:
        earlier_goals = "the earlier observations would keep the real goal"
        conflicts = {
            "n_steps": (self.n_steps > 1, "the later actions aimed at the real goal"),
            "frame_stack": (self.frame_stack > 1, earlier_goals),
            "obs_differences": (self.obs_differences > 0, earlier_goals),
            "central_critic": (self.central_critic, "the privileged state is not relabelled"),
        }
        for name, (is_set, reason) in conflicts.items():
            if is_set:
                raise FastRLError(f"her cannot be used with {name}, because {reason}")

    def unused(self, *, continuous: bool) -> dict[str, str]:
        reasons = super().unused(continuous=continuous)
        if not self.prioritized_replay:
            names = ("prioritized_replay_alpha", "prioritized_replay_beta")
            reasons |= dict.fromkeys(names, "prioritized_replay is off")
        if self.her is None:
            reasons["n_sampled_goal"] = "her is none"
        return reasons
