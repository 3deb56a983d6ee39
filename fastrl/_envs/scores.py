"""The scores of whole games, which can differ from the returns that an agent learns from.

Wrappers may clip or normalise the rewards, and may end an episode at each lost life while the game
goes on. A recorder beneath them, such as `RecordEpisodeStatistics` or Stable-Baselines3's
`Monitor`, still sees the real game, and gives its score in `info["episode"]`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

Totals = tuple[float, int]
"""The return and the length of an episode or a game."""


class Score(NamedTuple):
    """What the end of an episode means for its game."""

    is_game_over: bool
    totals: Totals | None = None
    """Without these, a game's totals are the sums over its episodes."""


LIFE_LOST, GAME_OVER = Score(is_game_over=False), Score(is_game_over=True)


class Scorekeeper:
    """Gathers the scores of a `VecEnv`'s games. Its subclasses read them from the environments."""

    def __init__(self, envs: Sequence[Any] = ()) -> None:
        self.envs = envs
        """The environments that it reads, or their one vector environment."""
        self.scores: list[Score | None] = []
        """An entry for each episode that ended, in order of step and then of environment.

        It is None where the environment says nothing of a game.
        """
        self.plays_whole_games = False
        """Evaluation sets this. A seeded reset then starts new games, and with `one_episode` an
        instance may stop only at the end of its game.
        """
        self.expects_scores = False
        """Evaluation sets this if training showed that a termination without a score is a life."""
        self.resumed_games = 0
        """How many games have gone on through a seeded reset, despite `plays_whole_games`."""

    def take(self) -> list[Score | None]:
        scores, self.scores = self.scores, []
        return scores

    def so_far(self, index: int) -> Totals | None:
        """The totals of an instance's game in progress, if a recorder shows them."""
        return None
