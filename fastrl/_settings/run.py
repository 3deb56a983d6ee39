"""The settings that only the command line has."""

from dataclasses import dataclass

from fastrl._settings.agent import AgentSettings
from fastrl._settings.kinds import BOOLEAN, NATURAL, choice, optional, text
from fastrl._settings.ppo import PPOSettings
from fastrl._settings.schema import setting

ALGORITHM_SETTINGS: dict[str, type[AgentSettings]] = {"ppo": PPOSettings}


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    algo: str = setting("ppo", choice(*ALGORITHM_SETTINGS), "The algorithm.")
    env: str | None = setting(None, text("ID"), "A Gymnasium id, or module:Id. Required.")
    run_dir: str | None = setting(
        None, optional(text("DIR")), "A new or empty folder for the run; none makes one in runs/."
    )
    eval_episodes: int = setting(100, NATURAL, "Episodes of the closing evaluation; 0 skips it.")
    quiet: bool = setting(False, BOOLEAN, "Print warnings and errors only.")
