"""Multi-agent environments in which one policy controls every agent."""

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
    """Each agent of each instance has a row, which is not `valid` while the agent is absent."""

    def __init__(
        self,
        name: str,
        envs: Sequence[MultiAgentEnv],
        codec: StepCodec,
        *,
        owned: bool = True,
        buffers: StepBuffers | None = None,
        first_index: int = 0,
    ) -> None:
        agents = len(envs[0].agent_indices)
        super().__init__(name, buffers or StepBuffers.allocate(len(envs) * agents, codec.size))
        self.agents, self._envs = agents, envs
        self._owned, self._first_index = owned, first_index
        methods = [env.methods for env in envs for _ in range(agents)]
        self._writer = StepWriter(codec, self.buffers, methods)
        self._finished = np.zeros(len(envs), bool)
        self._one_episode = False

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._one_episode = one_episode
        self._writer.clear()
        for index, env in enumerate(self._envs):
            env.reset(seed + index * self.agents)
            self._write_observations(env, index * self.agents)
        self._writer.require_legal(self._describe)

    def step(self, actions: Any) -> None:
        actions = unbatched(actions, self.count)
        for column in self.buffers[2:]:
            column.fill(0)
        for index, env in enumerate(self._envs):
            if not env.acting:
                continue
            rows = {agent: index * self.agents + env.agent_indices[agent] for agent in env.acting}
            env.step({agent: actions[row] for agent, row in rows.items()})
            for agent, row in rows.items():
                self._record(env, agent, row)
            self._finished[index] = not env.acting
            if not (env.acting or self._one_episode):
                env.reset()
            self._write_observations(env, index * self.agents)
        self._writer.require_legal(self._describe)

    def finished(self) -> Array:
        return self._finished

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            env.wrapped.close()

    def _record(self, env: MultiAgentEnv, agent: Any, row: int) -> None:
        self.buffers.valid[row] = True
        try:
            self._writer.write_reward(row, env.rewards[agent])
            if agent in env.end_flags:
                self._writer.write_final(row, *env.observed[agent], *env.end_flags[agent])
                if self._final_infos is not None:
                    self._final_infos.append(detached(dict(env.observed[agent][1])))
        except (TypeError, ValueError) as error:
            raise RunError(f"{self._describe(row)}: {error}") from None

    def _write_observations(self, env: MultiAgentEnv, first: int) -> None:
        for agent, agent_index in env.agent_indices.items():
            try:
                if agent in env.observed and agent not in env.end_flags:
                    self._writer.write_observation(first + agent_index, *env.observed[agent])
                else:
                    self._writer.write_absent(first + agent_index)
            except (TypeError, ValueError) as error:
                raise RunError(f"{self._describe(first + agent_index)}: {error}") from None

    def _describe(self, row: int) -> str:
        index, agent_index = divmod(row, self.agents)
        agent = list(self._envs[index].agent_indices)[agent_index]
        return f"{self.name}, environment {self._first_index + index}, {agent}"
