"""Self-play: the policy controls one agent, and a frozen opponent controls the others."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fastrl._envs.multi_agent.pettingzoo import Agent, MultiAgentEnv
from fastrl._envs.spaces import Array
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.spaces.trees import unbatched
from fastrl._envs.step_writer import StepWriter, reward_array
from fastrl._envs.vec_env import StepBuffers, VecEnv, detached
from fastrl._utils.errors import FastRLError, RunError
from fastrl._utils.seeding import RngStream, stream_key

_MOST_MOVES_WITHOUT_A_TURN = 10_000


class Player(Protocol):
    def act(
        self, encoded: Array, states: Sequence[Array | None], noise: tuple[int, int]
    ) -> tuple[Any, Sequence[Array | None]]:
        """Returns a batch of actions and the next states. A state of None starts an episode."""


class Opponents(Protocol):
    def choose(self, rng: np.random.Generator) -> Player: ...

    def report(self, opponent: Any, score: float) -> None:
        """Records the policy's return in an episode against `opponent`."""


@dataclass
class _Match:
    """One episode, in which the policy controls `agent`."""

    env: MultiAgentEnv
    rng: np.random.Generator
    agent: Agent
    opponent: Player
    states: dict[Agent, Array | None] = field(default_factory=dict)
    reward: Any = 0.0
    """The sum of the agent's rewards since the policy's latest action."""
    score: float = 0.0
    has_acted: bool = False


class SelfPlayEnvs(VecEnv):
    """A step lasts until the policy's next turn. Each episode draws its agent and its opponent."""

    def __init__(
        self,
        name: str,
        envs: Sequence[MultiAgentEnv],
        codec: StepCodec,
        opponents: Opponents,
        *,
        owned: bool = True,
    ) -> None:
        super().__init__(name, StepBuffers.allocate(len(envs), codec.size))
        self._envs, self._opponents, self._owned = envs, opponents, owned
        self._agents = list(envs[0].agent_indices)
        self._no_reward = np.zeros(codec.task_spec.rewards)
        self._writer = StepWriter(codec, self.buffers, [env.methods for env in envs])
        methods = [env.methods for env in envs for _ in self._agents]
        opponent_buffers = StepBuffers.allocate(len(methods), codec.size)
        self._opponent_steps = opponent_buffers.observations
        self._opponent_writer = StepWriter(
            codec.without_privileged_state(), opponent_buffers, methods
        )
        self._matches: dict[int, _Match] = {}

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._one_episode = one_episode
        self._key, self._draws = stream_key(seed, RngStream.OPPONENT_ACTIONS), 0
        self._writer.clear()
        self._opponent_writer.clear()
        for index in range(self.count):
            rng = np.random.default_rng(stream_key(seed + index, RngStream.MATCHES))
            self._begin_match(index, rng, seed + index)
        self._advance({})

    def step(self, actions: Any) -> None:
        self.buffers.clear_outcomes()
        actions = unbatched(actions, self.count)
        self._advance({index: actions[index] for index in self._matches})

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            env.wrapped.close()

    def _begin_match(self, index: int, rng: np.random.Generator, seed: int | None = None) -> None:
        agent = self._agents[rng.integers(len(self._agents))]
        self._matches[index] = _Match(self._envs[index], rng, agent, self._opponents.choose(rng))
        self._envs[index].reset(seed)

    def _advance(self, actions: dict[int, Any]) -> None:
        """Plays the policy's `actions`, and then the opponents' moves until its next turn."""
        infos: dict[int, Any] = {}
        for _ in range(_MOST_MOVES_WITHOUT_A_TURN):
            matches = self._matches.items()
            moving = [i for i, m in matches if i in actions or m.agent not in m.env.acting]
            if not moving:
                break
            for index, moves in self._opponent_actions(moving).items():
                match = self._matches[index]
                if index in actions:
                    moves[match.agent], match.has_acted = actions.pop(index), True
                match.env.step(moves)
                self._after_move(index, match, infos)
        else:
            raise RunError(
                f"{self.name}: {_MOST_MOVES_WITHOUT_A_TURN:,} moves have given the policy no turn"
            )
        if self._final_infos is not None:
            self._final_infos += [infos[index] for index in sorted(infos)]
        for index, match in self._matches.items():
            try:
                if match.has_acted:
                    self._write_reward(index, match)
                self._writer.write_observation(index, *match.env.observed[match.agent])
            except (TypeError, ValueError) as error:
                raise RunError(f"{self._describe(index)}: {error}") from None
        self._writer.require_legal(self._describe)

    def _opponent_actions(self, moving: list[int]) -> dict[int, dict[Agent, Any]]:
        """Returns the opponents' actions in those instances, with one batch for each opponent."""
        by_opponent: dict[Player, list[tuple[int, int, Agent]]] = defaultdict(list)
        for index in moving:
            match = self._matches[index]
            for agent in match.env.acting:
                if agent != match.agent:
                    row = index * len(self._agents) + match.env.agent_indices[agent]
                    by_opponent[match.opponent].append((row, index, agent))
                    try:
                        self._opponent_writer.write_observation(row, *match.env.observed[agent])
                    except (TypeError, ValueError) as error:
                        raise RunError(f"{self._describe_opponent(row)}: {error}") from None
        self._opponent_writer.require_legal(self._describe_opponent)
        moves: dict[int, dict[Agent, Any]] = {index: {} for index in moving}
        for opponent, requests in by_opponent.items():
            encoded = self._opponent_steps[[row for row, _, _ in requests]]
            states = [self._matches[index].states.get(agent) for _, index, agent in requests]
            self._draws += 1
            try:
                batch, next_states = opponent.act(encoded, states, (self._key, self._draws))
            except FastRLError as error:
                raise RunError(f"{self.name}, an opponent's turn: {error}") from None
            for (_, index, agent), action, state in zip(
                requests, unbatched(batch, len(requests)), next_states, strict=True
            ):
                moves[index][agent], self._matches[index].states[agent] = action, state
        return moves

    def _after_move(self, index: int, match: _Match, infos: dict[int, Any]) -> None:
        """Adds up the policy's reward and, if its agent has finished, ends the episode."""
        env, agent = match.env, match.agent
        try:
            match.reward = match.reward + reward_array(env.rewards.get(agent, 0.0))
            if env.acting and agent not in env.end_flags:
                return
            if match.has_acted:
                self._write_reward(index, match)
                self._writer.write_final(index, *env.observed[agent], *env.end_flags[agent])
                if self._final_infos is not None:
                    infos[index] = detached(dict(env.observed[agent][1]))
        except (TypeError, ValueError) as error:
            raise RunError(f"{self._describe(index)}: {error}") from None
        if match.has_acted:
            self._opponents.report(match.opponent, match.score)
        if match.has_acted and self._one_episode:
            del self._matches[index]
        else:
            self._begin_match(index, match.rng)

    def _write_reward(self, index: int, match: _Match) -> None:
        reward, match.reward = match.reward, 0.0
        self._writer.write_reward(index, self._no_reward + reward)
        match.score += self.buffers.rewards[index]

    def _describe(self, index: int) -> str:
        return f"{self.name}, environment {index}, {self._matches[index].agent}"

    def _describe_opponent(self, row: int) -> str:
        index, agent_index = divmod(row, len(self._agents))
        return f"{self.name}, environment {index}, {self._agents[agent_index]}"
