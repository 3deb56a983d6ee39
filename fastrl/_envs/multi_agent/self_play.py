"""Games in which the policy takes one seat, and frozen opponents take the others."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fastrl._envs.multi_agent.pettingzoo import Agent, MultiAgentEnv
from fastrl._envs.spaces import Array
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.spaces.trees import unbatched
from fastrl._envs.step_writer import StepWriter
from fastrl._envs.vec_env import StepBuffers, VecEnv, detached
from fastrl._utils.errors import FastRLError, RunError
from fastrl._utils.seeding import RngStream, stream_key

_MOST_MOVES_WITHOUT_A_TURN = 10_000


class Player(Protocol):
    def act(
        self, encoded: Array, states: Sequence[Array | None], noise: tuple[int, int]
    ) -> tuple[Any, Sequence[Array | None]]:
        """A batch of actions, and each row's next state. None starts an episode."""


class Opponents(Protocol):
    def choose(self, rng: np.random.Generator) -> Player: ...

    def report(self, opponent: Any, score: float) -> None:
        """The return that the policy has got in an episode against it."""


@dataclass
class _Match:
    """One episode."""

    game: MultiAgentEnv
    rng: np.random.Generator
    agent: Agent
    opponent: Player
    states: dict[Agent, Array | None] = field(default_factory=dict)
    reward: Any = 0.0
    """Since the policy's latest action."""
    score: float = 0.0
    has_acted: bool = False


class SelfPlayEnvs(VecEnv):
    """A step lasts until the policy's next turn. Each episode draws a seat and an opponent."""

    def __init__(
        self,
        name: str,
        games: Sequence[MultiAgentEnv],
        codec: StepCodec,
        opponents: Opponents,
        *,
        owned: bool = True,
    ) -> None:
        super().__init__(name, StepBuffers.carve(len(games), codec.size))
        self._games, self._opponents, self._owned = games, opponents, owned
        self._agents, self._no_reward = (
            list(games[0].agent_indices),
            np.zeros(codec.task_spec.rewards),
        )
        self._writer = StepWriter(codec, self.buffers, [game.methods for game in games])
        methods = [game.methods for game in games for _ in self._agents]
        theirs = StepBuffers.carve(len(methods), codec.size)
        self._their_rows = theirs.observations
        self._their_writer = StepWriter(codec.without_privileged_state(), theirs, methods)
        self._matches: dict[int, _Match] = {}

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._one_episode = one_episode
        self._key, self._draws = stream_key(seed, RngStream.OPPONENT_ACTIONS), 0
        self._writer.clear()
        self._their_writer.clear()
        for index in range(self.count):
            rng = np.random.default_rng(stream_key(seed + index, RngStream.MATCHES))
            self._begin(index, rng, seed + index)
        self._advance({})

    def step(self, actions: Any) -> None:
        self.buffers.clear_outcomes()
        actions = unbatched(actions, self.count)
        self._advance({index: actions[index] for index in self._matches})

    def close(self) -> None:
        for game in self._games if self._owned else ():
            game.env.close()

    def _begin(self, index: int, rng: np.random.Generator, seed: int | None = None) -> None:
        agent = self._agents[rng.integers(len(self._agents))]
        self._matches[index] = _Match(self._games[index], rng, agent, self._opponents.choose(rng))
        self._games[index].reset(seed)

    def _advance(self, actions: dict[int, Any]) -> None:
        infos: dict[int, Any] = {}
        for _ in range(_MOST_MOVES_WITHOUT_A_TURN):
            matches = self._matches.items()
            if not (
                moving := [i for i, m in matches if i in actions or m.agent not in m.game.turn]
            ):
                break
            for index, moves in self._their_moves(moving).items():
                match = self._matches[index]
                if index in actions:
                    moves[match.agent], match.has_acted = actions.pop(index), True
                match.game.play(moves)
                self._settle(index, match, infos)
        else:
            raise RunError(
                f"{self.name}: {_MOST_MOVES_WITHOUT_A_TURN:,} moves have given the policy no turn"
            )
        if self._final_infos is not None:
            self._final_infos += [infos[index] for index in sorted(infos)]
        for index, match in self._matches.items():
            try:
                if match.has_acted:
                    self._pay(index, match)
                self._writer.show(index, *match.game.views[match.agent])
            except (TypeError, ValueError) as error:
                raise RunError(f"{self._describe(index)}: {error}") from None
        self._writer.require_legal(self._describe)

    def _their_moves(self, moving: list[int]) -> dict[int, dict[Agent, Any]]:
        """In one batch for each opponent."""
        turns: dict[Player, list[tuple[int, int, Agent]]] = defaultdict(list)
        for index in moving:
            match = self._matches[index]
            for agent in match.game.turn:
                if agent != match.agent:
                    row = index * len(self._agents) + match.game.agent_indices[agent]
                    turns[match.opponent].append((row, index, agent))
                    try:
                        self._their_writer.show(row, *match.game.views[agent])
                    except (TypeError, ValueError) as error:
                        raise RunError(f"{self._describe_theirs(row)}: {error}") from None
        self._their_writer.require_legal(self._describe_theirs)
        moves: dict[int, dict[Agent, Any]] = {index: {} for index in moving}
        for opponent, own in turns.items():
            encoded = self._their_rows[[row for row, _, _ in own]]
            states = [self._matches[index].states.get(agent) for _, index, agent in own]
            self._draws += 1
            try:
                batch, later = opponent.act(encoded, states, (self._key, self._draws))
            except FastRLError as error:
                raise RunError(f"{self.name}, an opponent's turn: {error}") from None
            for (_, index, agent), action, state in zip(
                own, unbatched(batch, len(own)), later, strict=True
            ):
                moves[index][agent], self._matches[index].states[agent] = action, state
        return moves

    def _settle(self, index: int, match: _Match, infos: dict[int, Any]) -> None:
        game, agent = match.game, match.agent
        try:
            match.reward = match.reward + np.asarray(game.rewards.get(agent, 0.0))
            if game.turn and agent not in game.endings:
                return
            if match.has_acted:
                self._pay(index, match)
                self._writer.end(index, *game.views[agent], *game.endings[agent])
                if self._final_infos is not None:
                    infos[index] = detached(dict(game.views[agent][1]))
        except (TypeError, ValueError) as error:
            raise RunError(f"{self._describe(index)}: {error}") from None
        if match.has_acted:
            self._opponents.report(match.opponent, match.score)
        if match.has_acted and self._one_episode:
            del self._matches[index]
        else:
            self._begin(index, match.rng)

    def _pay(self, index: int, match: _Match) -> None:
        reward, match.reward = match.reward, 0.0
        self._writer.reward(index, self._no_reward + reward)
        match.score += self.buffers.rewards[index]

    def _describe(self, index: int) -> str:
        return f"{self.name}, environment {index}, {self._matches[index].agent}"

    def _describe_theirs(self, row: int) -> str:
        index, agent_index = divmod(row, len(self._agents))
        return f"{self.name}, environment {index}, {self._agents[agent_index]}"
