"""Games in which one policy plays every agent. Each agent of each game is a row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastrl._envs.multi_agent.pettingzoo import MultiAgentEnv
from fastrl._envs.spaces import Array
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.spaces.trees import unbatched
from fastrl._envs.step_writer import StepWriter
from fastrl._envs.vec_env import StepBuffers, VecEnv, detached
from fastrl._utils.errors import RunError


class SharedPolicyEnvs(VecEnv):
    """The row of an agent that has finished, or has yet to join, is not valid."""

    def __init__(
        self,
        name: str,
        games: Sequence[MultiAgentEnv],
        codec: StepCodec,
        *,
        owned: bool = True,
        buffers: StepBuffers | None = None,
        first_index: int = 0,
    ) -> None:
        agents = len(games[0].agent_indices)
        super().__init__(name, buffers or StepBuffers.carve(len(games) * agents, codec.size))
        self.agents, self._games = agents, games
        self._owned, self._first_index = owned, first_index
        methods = [game.methods for game in games for _ in range(agents)]
        self._writer = StepWriter(codec, self.buffers, methods)
        self._finished = np.zeros(len(games), bool)
        self._one_episode = False

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._one_episode = one_episode
        self._writer.clear()
        for index, game in enumerate(self._games):
            game.reset(seed + index * self.agents)
            self._show(game, index * self.agents)
        self._writer.require_legal(self._describe)

    def step(self, actions: Any) -> None:
        actions = unbatched(actions, self.count)
        for column in self.buffers[2:]:
            column.fill(0)
        for index, game in enumerate(self._games):
            if not game.turn:
                continue
            rows = {agent: index * self.agents + game.agent_indices[agent] for agent in game.turn}
            game.play({agent: actions[row] for agent, row in rows.items()})
            for agent, row in rows.items():
                self._record(game, agent, row)
            self._finished[index] = not game.turn
            if not (game.turn or self._one_episode):
                game.reset()
            self._show(game, index * self.agents)
        self._writer.require_legal(self._describe)

    def finished(self) -> Array:
        return self._finished

    def close(self) -> None:
        for game in self._games if self._owned else ():
            game.env.close()

    def _record(self, game: MultiAgentEnv, agent: Any, row: int) -> None:
        self.buffers.valid[row] = True
        try:
            self._writer.reward(row, game.rewards[agent])
            if agent in game.endings:
                self._writer.end(row, *game.views[agent], *game.endings[agent])
                if self._final_infos is not None:
                    self._final_infos.append(detached(dict(game.views[agent][1])))
        except (TypeError, ValueError) as error:
            raise RunError(f"{self._describe(row)}: {error}") from None

    def _show(self, game: MultiAgentEnv, first: int) -> None:
        for agent, agent_index in game.agent_indices.items():
            try:
                if agent in game.views and agent not in game.endings:
                    self._writer.show(first + agent_index, *game.views[agent])
                else:
                    self._writer.show_nobody(first + agent_index)
            except (TypeError, ValueError) as error:
                raise RunError(f"{self._describe(first + agent_index)}: {error}") from None

    def _describe(self, row: int) -> str:
        index, agent_index = divmod(row, self.agents)
        agent = list(self._games[index].agent_indices)[agent_index]
        return f"{self.name}, environment {self._first_index + index}, {agent}"
