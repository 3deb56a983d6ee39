"""PettingZoo's two kinds of environment, as one kind of game."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from gymnasium import Env
from gymnasium.vector import VectorEnv

from fastrl._envs.probe import Probe
from fastrl._envs.spaces import Space
from fastrl._envs.step_writer import Methods
from fastrl._utils.errors import FastRLError, RunError

Agent = Any


def is_pettingzoo_env(env: Any) -> bool:
    return not isinstance(env, type | Env | VectorEnv) and hasattr(env, "possible_agents")


class MultiAgentEnv(ABC):
    """A `limit` cuts it after that many calls of `play`."""

    def __init__(self, name: str, env: Any, limit: int | None) -> None:
        self.name, self.env, self._limit = name, env, limit
        self.agent_indices: dict[Agent, int] = {
            agent: i for i, agent in enumerate(env.possible_agents)
        }
        self.methods = Methods(state=self._state if hasattr(env, "state") else None)
        self.turn: list[Agent] = []
        """Those who act next, by seat. Nobody does once it is over."""
        self.views: dict[Agent, tuple[Any, Any]] = {}
        """Their observations and infos, and those of the agents in `endings`."""
        self.endings: dict[Agent, tuple[bool, bool]] = {}
        """Whether the latest move terminated or truncated them."""
        self.rewards: Mapping[Agent, Any] = {}
        self._moves = 0
        self._known_state: Any = None

    def spaces(self) -> tuple[Space, Space]:
        if not self.agent_indices:
            raise FastRLError(f"{self.name} has no possible_agents")
        first, found = next(iter(self.agent_indices)), []
        for kind in ("observation", "action"):
            space_of = getattr(self.env, f"{kind}_space")
            found.append(own := space_of(first))
            for agent in self.agent_indices:
                if space_of(agent) != own:
                    raise FastRLError(
                        f"{self.name}'s agents share a policy, but their {kind} spaces differ:"
                        f" {first} has {own}, and {agent} has {space_of(agent)}"
                    )
        return found[0], found[1]

    def reset(self, seed: int | None = None) -> None:
        self._moves, self._known_state, self.endings, self.rewards = 0, None, {}, {}
        self._reset(seed)
        if not self.turn:
            raise RunError(f"{self.name} has no agents after a reset")

    def play(self, actions: dict[Agent, Any]) -> None:
        self._moves, self._known_state, self.endings = self._moves + 1, None, {}
        self._play(actions, is_last=self._moves == self._limit)

    def _in_agent_order(self, agents: Any) -> list[Agent]:
        if strangers := [agent for agent in agents if agent not in self.agent_indices]:
            raise RunError(f"{self.name}: {strangers[0]} is not among its possible_agents")
        return sorted(agents, key=self.agent_indices.__getitem__)

    def _state(self) -> Any:
        if self._known_state is None:
            self._known_state = self.env.state()
        return self._known_state

    @abstractmethod
    def _reset(self, seed: int | None) -> None: ...

    @abstractmethod
    def _play(self, actions: dict[Agent, Any], *, is_last: bool) -> None: ...


class ParallelEnv(MultiAgentEnv):
    def _reset(self, seed: int | None) -> None:
        observations, infos = self._parts(self.env.reset(seed=seed), "reset", 2)
        self.turn = self._in_agent_order(self.env.agents)
        self._look(observations, infos)

    def _play(self, actions: dict[Agent, Any], *, is_last: bool) -> None:
        observations, self.rewards, ends, cuts, infos = self._parts(
            self.env.step(actions), "step", 5
        )
        live = [a for a in self.env.agents if not (is_last or ends.get(a) or cuts.get(a))]
        for agent in self.turn:
            if agent not in self.rewards:
                raise RunError(f"{self.name}, step(): {agent} has acted, but has no reward")
            if agent not in live:
                is_cut = bool(cuts.get(agent) or (is_last and agent in self.env.agents))
                self.endings[agent] = (bool(ends.get(agent)) or not is_cut, is_cut)
        self.turn = self._in_agent_order(live)
        self._look(observations, infos)

    def _parts(self, result: Any, method: str, count: int) -> Any:
        is_whole = isinstance(result, tuple | list) and len(result) == count
        if not (is_whole and all(isinstance(part, Mapping) for part in result)):
            raise RunError(f"{self.name}, {method}(): it must return {count} dicts by agent")
        return result

    def _look(self, observations: Mapping[Agent, Any], infos: Mapping[Agent, Any]) -> None:
        earlier, self.views = self.views, {}
        for agent in (*self.turn, *self.endings):
            if agent in observations:
                self.views[agent] = observations[agent], infos.get(agent, {})
            elif self.endings.get(agent, (False,))[0]:  # Nothing reads a terminal observation.
                self.views[agent] = earlier[agent][0], infos.get(agent, {})
            else:
                raise RunError(f"{self.name} gave no observation for {agent}")


class TurnBasedEnv(MultiAgentEnv):
    def _reset(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self._pass_to_the_living(is_last=False)

    def _play(self, actions: dict[Agent, Any], *, is_last: bool) -> None:
        self.env.step(actions[self.turn[0]])
        self.rewards = dict(self.env.rewards)
        self._pass_to_the_living(is_last=is_last)

    def _pass_to_the_living(self, *, is_last: bool) -> None:
        env, self.turn, self.views = self.env, [], {}
        while env.agents and (agent := env.agent_selection) not in self.endings:
            self._look(agent)
            flags = bool(env.terminations[agent]), bool(env.truncations[agent])
            if not any(flags):
                self.turn = self._in_agent_order([agent] * (not is_last))
                break
            self.endings[agent] = flags
            env.step(None)
        for agent in env.agents if not self.turn else ():
            if agent not in self.endings:
                self._look(agent)
                self.endings[agent] = (bool(env.terminations[agent]), True)

    def _look(self, agent: Agent) -> None:
        self.views[agent] = self.env.observe(agent), self.env.infos.get(agent, {})


def as_multi_agent(name: str, env: Any, limit: int | None) -> MultiAgentEnv:
    if not hasattr(env, "observe"):
        return ParallelEnv(name, env, limit)
    if not getattr(env, "metadata", {}).get("is_parallelizable"):
        return TurnBasedEnv(name, env, limit)
    from pettingzoo.utils.conversions import aec_to_parallel

    return ParallelEnv(name, aec_to_parallel(env), limit)


class MultiAgentProbe(Probe):
    def __init__(self, game: MultiAgentEnv, seed: int) -> None:
        super().__init__(game.name, game.env, game.spaces(), seed)
        self._game = game

    def _reset(self) -> tuple[Any, Any]:
        self._game.reset(self._seed)
        return self._game.views[self._game.turn[0]]

    def _step(self) -> Any:
        self._reset()
        game, first = self._game, self._game.turn[0]
        game.play({agent: self._legal_action(*game.views[agent]) for agent in game.turn})
        return game.rewards[first]

    def _methods(self) -> Methods:
        return self._game.methods

    def _declared(self, name: str) -> Any:
        found = getattr(getattr(self._env, "unwrapped", self._env), name, None)
        return found(next(iter(self._game.agent_indices))) if callable(found) else found
