"""One interface, `MultiAgentEnv`, for PettingZoo's parallel and turn-based (AEC) environments."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from gymnasium import Env
from gymnasium.vector import VectorEnv

from fastrl._envs.probe import Probe
from fastrl._envs.spaces import Space
from fastrl._envs.step_writer import Methods, end_flag
from fastrl._utils.errors import FastRLError, RunError

Agent = Any


def is_pettingzoo_env(env: Any) -> bool:
    return not isinstance(env, type | Env | VectorEnv) and hasattr(env, "possible_agents")


class MultiAgentEnv(ABC):
    """Wraps a PettingZoo environment, and truncates its episodes after `limit` calls of `step`."""

    def __init__(self, name: str, env: Any, limit: int | None) -> None:
        self.name, self.wrapped, self._limit = name, env, limit
        self.agent_indices: dict[Agent, int] = {
            agent: i for i, agent in enumerate(env.possible_agents)
        }
        self.methods = Methods(state=self._state if hasattr(env, "state") else None)
        self.acting: list[Agent] = []
        """The agents that act next, in order of agent index. It is empty once the episode ends."""
        self.observed: dict[Agent, tuple[Any, Any]] = {}
        """The `(observation, info)` of each agent in `acting` or in `end_flags`."""
        self.end_flags: dict[Agent, tuple[bool, bool]] = {}
        """The `(terminated, truncated)` of each agent that finished in the latest step."""
        self.rewards: Mapping[Agent, Any] = {}
        self._steps = 0
        self._cached_state: Any = None

    def spaces(self) -> tuple[Space, Space]:
        if not self.agent_indices:
            raise FastRLError(f"{self.name} has no possible_agents")
        first, found = next(iter(self.agent_indices)), []
        for kind in ("observation", "action"):
            space_of = getattr(self.wrapped, f"{kind}_space")
            found.append(space := space_of(first))
            for agent in self.agent_indices:
                if space_of(agent) != space:
                    raise FastRLError(
                        f"{self.name}'s agents share a policy, but their {kind} spaces differ:"
                        f" {first} has {space}, and {agent} has {space_of(agent)}"
                    )
        return found[0], found[1]

    def reset(self, seed: int | None = None) -> None:
        self._steps, self._cached_state, self.end_flags, self.rewards = 0, None, {}, {}
        self._reset(seed)
        if not self.acting:
            raise RunError(f"{self.name} has no agents after a reset")

    def step(self, actions: dict[Agent, Any]) -> None:
        self._steps, self._cached_state, self.end_flags = self._steps + 1, None, {}
        self._step(actions, is_last=self._steps == self._limit)

    def _in_agent_order(self, agents: Any) -> list[Agent]:
        if unknown := [agent for agent in agents if agent not in self.agent_indices]:
            raise RunError(f"{self.name}: {unknown[0]} is not among its possible_agents")
        return sorted(agents, key=self.agent_indices.__getitem__)

    def _flags_of(
        self, agent: Agent, terminations: Mapping[Agent, Any], truncations: Mapping[Agent, Any]
    ) -> tuple[bool, bool]:
        terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
        if terminated is False and truncated is False:  # The usual case, and quicker.
            return False, False
        try:
            return end_flag("terminated", terminated), end_flag("truncated", truncated)
        except FastRLError as error:
            raise RunError(f"{self.name}, {agent}, step(): {error}") from None

    def _state(self) -> Any:
        if self._cached_state is None:
            self._cached_state = self.wrapped.state()
        return self._cached_state

    @abstractmethod
    def _reset(self, seed: int | None) -> None: ...

    @abstractmethod
    def _step(self, actions: dict[Agent, Any], *, is_last: bool) -> None: ...


class ParallelEnv(MultiAgentEnv):
    def _reset(self, seed: int | None) -> None:
        observations, infos = self._checked_dicts(self.wrapped.reset(seed=seed), "reset", 2)
        self.acting = self._in_agent_order(self.wrapped.agents)
        self._observe(observations, infos)

    def _step(self, actions: dict[Agent, Any], *, is_last: bool) -> None:
        result = self._checked_dicts(self.wrapped.step(actions), "step", 5)
        observations, self.rewards, terminations, truncations, infos = result
        remaining = [] if is_last else self.wrapped.agents
        live = [a for a in remaining if not any(self._flags_of(a, terminations, truncations))]
        for agent in self.acting:
            if agent not in self.rewards:
                raise RunError(f"{self.name}, step(): {agent} has acted, but has no reward")
            if agent not in live:
                terminated, truncated = self._flags_of(agent, terminations, truncations)
                truncated = truncated or (is_last and agent in self.wrapped.agents)
                self.end_flags[agent] = (terminated or not truncated, truncated)
        self.acting = self._in_agent_order(live)
        self._observe(observations, infos)

    def _checked_dicts(self, result: Any, method: str, count: int) -> Any:
        has_all_parts = isinstance(result, tuple | list) and len(result) == count
        if not (has_all_parts and all(isinstance(part, Mapping) for part in result)):
            raise RunError(f"{self.name}, {method}(): it must return {count} dicts by agent")
        return result

    def _observe(self, observations: Mapping[Agent, Any], infos: Mapping[Agent, Any]) -> None:
        previous, self.observed = self.observed, {}
        for agent in (*self.acting, *self.end_flags):
            if agent in observations:
                self.observed[agent] = observations[agent], infos.get(agent, {})
            elif self.end_flags.get(agent, (False,))[0]:
                # It terminated, so nothing reads its last observation. The previous one will do.
                self.observed[agent] = previous[agent][0], infos.get(agent, {})
            else:
                raise RunError(f"{self.name} gave no observation for {agent}")


class TurnBasedEnv(MultiAgentEnv):
    def _reset(self, seed: int | None) -> None:
        self.wrapped.reset(seed=seed)
        self._advance_to_live_agent(is_last=False)

    def _step(self, actions: dict[Agent, Any], *, is_last: bool) -> None:
        self.wrapped.step(actions[self.acting[0]])
        self.rewards = dict(self.wrapped.rewards)
        self._advance_to_live_agent(is_last=is_last)

    def _advance_to_live_agent(self, *, is_last: bool) -> None:
        """Steps past the agents that have finished. `is_last` truncates all those that are left."""
        env, self.acting, self.observed = self.wrapped, [], {}
        while env.agents and (agent := env.agent_selection) not in self.end_flags:
            self._observe(agent)
            flags = self._flags_of(agent, env.terminations, env.truncations)
            if not any(flags):
                self.acting = [] if is_last else self._in_agent_order([agent])
                break
            self.end_flags[agent] = flags
            env.step(None)
        if self.acting:
            return
        for agent in env.agents:
            if agent not in self.end_flags:
                self._observe(agent)
                terminated, _ = self._flags_of(agent, env.terminations, env.truncations)
                self.end_flags[agent] = (terminated, True)

    def _observe(self, agent: Agent) -> None:
        self.observed[agent] = self.wrapped.observe(agent), self.wrapped.infos.get(agent, {})


def as_multi_agent(name: str, env: Any, limit: int | None) -> MultiAgentEnv:
    if not hasattr(env, "observe"):
        return ParallelEnv(name, env, limit)
    if not getattr(env, "metadata", {}).get("is_parallelizable"):
        return TurnBasedEnv(name, env, limit)
    from pettingzoo.utils.conversions import aec_to_parallel

    return ParallelEnv(name, aec_to_parallel(env), limit)


class MultiAgentProbe(Probe):
    def __init__(self, env: MultiAgentEnv, seed: int) -> None:
        super().__init__(env.name, env.wrapped, env.spaces(), seed)
        self._multi_agent = env

    def _reset(self) -> tuple[Any, Any]:
        self._multi_agent.reset(self._seed)
        return self._multi_agent.observed[self._multi_agent.acting[0]]

    def _step(self) -> Any:
        self._reset()
        env, first = self._multi_agent, self._multi_agent.acting[0]
        env.step({agent: self._legal_action(*env.observed[agent]) for agent in env.acting})
        return env.rewards[first]

    def _methods(self) -> Methods:
        return self._multi_agent.methods

    def _declared(self, name: str) -> Any:
        found = getattr(getattr(self._env, "unwrapped", self._env), name, None)
        return found(next(iter(self._multi_agent.agent_indices))) if callable(found) else found
