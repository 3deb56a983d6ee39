"""Turns the episodes that an agent learns from into the games that training reports."""

from collections.abc import Sequence

from fastrl._envs.scores import GAME_OVER, LIFE_LOST, Score, Totals


class Games:
    """Where no environment gives a score, each episode is a game with its own totals."""

    def __init__(self) -> None:
        self.has_scores = False
        """Whether an environment has said anything of a game."""
        self.has_unmarked_lives = False
        """Whether episodes terminate without a score, although others have one.

        That is how lives look above a recorder that fastrl does not recognise.
        """
        self._has_reported_episodes = False
        self._earlier_lives: dict[int, Totals] = {}

    def notice(self, scores: Sequence[Score | None], episodes: int) -> bool:
        """Returns whether these are the first scores, and the returns reported so far are void."""
        if self.has_scores:
            return False
        self.has_scores = any(scores)
        if self.has_scores:
            return self._has_reported_episodes
        self._has_reported_episodes |= episodes > 0
        return False

    def end_episode(
        self, env: int, totals: Totals, terminated: bool, score: Score | None
    ) -> Totals | None:
        """Returns the totals of the game, or None if it goes on."""
        if score is None:
            self.has_unmarked_lives |= terminated
            score = LIFE_LOST if terminated else GAME_OVER
        earlier = self._earlier_lives.pop(env, (0.0, 0))
        sums = earlier[0] + totals[0], earlier[1] + totals[1]
        if score.is_game_over:
            return score.totals or sums
        self._earlier_lives[env] = sums
        return None
