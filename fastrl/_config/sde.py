"""The settings of generalised state-dependent exploration (gSDE)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastrl._config.fields import BOOLEAN, integer, setting

# The noise is a sum over hundreds of features, so each weight must start small.
_OFF_POLICY_LOG_STD_INIT = -3.0


class SdeSpec(NamedTuple):
    """gSDE as a policy and its collector need to know it."""

    sample_freq: int
    follows_episodes: bool
    """Whether the noise is drawn anew with each episode, rather than with each rollout."""
    use_expln: bool


@dataclass(frozen=True, kw_only=True)
class SdeSettings:
    use_sde: bool = setting(
        False,
        BOOLEAN,
        "Explore `Box` actions with generalised state-dependent exploration (gSDE), whose noise"
        " is a linear function of the actor's last features, and so changes smoothly.",
    )
    sde_sample_freq: int = setting(
        -1,
        integer(-1, 2**31),
        "The number of steps after which gSDE draws new weights for its noise. They are also drawn"
        " after each round of training, and with `-1` only then.",
    )
    use_expln: bool = setting(
        False,
        BOOLEAN,
        "Let the standard deviations of gSDE's weights grow only logarithmically above 1, rather"
        " than exponentially.",
    )

    def unused_by_sde(self) -> dict[str, str]:
        names = ("sde_sample_freq", "use_expln", "use_sde_at_warmup")
        return {} if self.use_sde else dict.fromkeys(names, "use_sde is off")

    def sde_spec(self, *, follows_episodes: bool) -> SdeSpec | None:
        if not self.use_sde:
            return None
        return SdeSpec(self.sde_sample_freq, follows_episodes, self.use_expln)


def implied_by_sde(algo: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that differ with gSDE."""
    if algo in ("sac", "tqc") and given.get("use_sde"):
        return {"log_std_init": _OFF_POLICY_LOG_STD_INIT}
    return {}
