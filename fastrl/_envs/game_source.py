"""PettingZoo's environments, as something that can be opened."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastrl._envs.base import VecEnv
from fastrl._envs.games import GameProbe, TurnBasedGame, as_game, is_game
from fastrl._envs.local import require_separate
from fastrl._envs.probing import Probe
from fastrl._envs.self_play import Opponents, SelfPlayEnvs
from fastrl._envs.shared_policy import SharedPolicyEnvs
from fastrl._envs.source import CopiesSource, Join
from fastrl._errors import FastRLError
from fastrl._spaces import Space
from fastrl._spaces.signals import SignalCodec


def _join(
    name: str,
    limit: int | None,
    spaces: tuple[Space, Space],
    codec: SignalCodec,
    opponents: Opponents | None,
    envs: Sequence[Any],
    **placing: Any,
) -> VecEnv:
    if not all(map(is_game, envs)):
        raise FastRLError(f"the function for {name} must return a PettingZoo environment each time")
    require_separate(name, envs)
    games = [as_game(name, env, limit) for env in envs]
    if any(game.spaces() != spaces or game.seats != games[0].seats for game in games):
        raise FastRLError(f"the copies of {name} differ in their agents or their spaces")
    if opponents is None:
        return SharedPolicyEnvs(name, games, codec, **placing)
    return SelfPlayEnvs(name, games, codec, opponents, **placing)


class GameSource(CopiesSource):
    """`sample` is the caller's own object, or the first that `make` has made."""

    backend = "pettingzoo"
    reason = "it is a game of several agents"

    def __init__(
        self, sample: Any, make: Callable[[], Any] | None, env_id: str | None, limit: int | None
    ) -> None:
        super().__init__(sample, make)
        self.id, self._limit, self.has_time_limit = env_id, limit, limit is not None
        known = env_id.rpartition(":")[2] if env_id else getattr(sample, "metadata", {}).get("name")
        self.name = known or type(sample).__name__
        self._game = as_game(self.name, sample, limit)
        self.spaces, self.seats = self._game.spaces(), len(self._game.seats)
        self.is_turn_based = isinstance(self._game, TurnBasedGame)

    def probe(self, seed: int) -> Probe:
        return GameProbe(self._game, seed)

    def _joining(self, codec: SignalCodec, opponents: Opponents | None, workers: int) -> Join:
        if opponents is None and self.is_turn_based:
            raise FastRLError(f"{self.name} is played in turns, which needs self_play")
        if opponents is not None and workers:
            raise FastRLError("self_play runs its opponents in this process: env_workers must be 0")
        return partial(_join, self.name, self._limit, self.spaces, codec, opponents)
