"""The factory of PettingZoo environments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastrl._envs.factory import PythonEnvFactory, Vectorize
from fastrl._envs.gym.sync import require_separate
from fastrl._envs.multi_agent.pettingzoo import (
    MultiAgentProbe,
    TurnBasedEnv,
    as_multi_agent,
    is_pettingzoo_env,
)
from fastrl._envs.multi_agent.self_play import Opponents, SelfPlayEnvs
from fastrl._envs.multi_agent.shared_policy import SharedPolicyEnvs
from fastrl._envs.probe import Probe
from fastrl._envs.spaces import Space
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.vec_env import VecEnv
from fastrl._utils.errors import FastRLError


def _vectorize(
    name: str,
    limit: int | None,
    spaces: tuple[Space, Space],
    codec: StepCodec,
    opponents: Opponents | None,
    envs: Sequence[Any],
    **options: Any,
) -> VecEnv:
    if not all(map(is_pettingzoo_env, envs)):
        raise FastRLError(f"the function for {name} must return a PettingZoo environment each time")
    require_separate(name, envs)
    instances = [as_multi_agent(name, env, limit) for env in envs]
    agent_indices = instances[0].agent_indices
    if any(env.spaces() != spaces or env.agent_indices != agent_indices for env in instances):
        raise FastRLError(f"the instances of {name} differ in their agents or their spaces")
    if opponents is None:
        return SharedPolicyEnvs(name, instances, codec, **options)
    return SelfPlayEnvs(name, instances, codec, opponents, **options)


class PettingZooFactory(PythonEnvFactory):
    """`sample` is the first environment that `make` made or, without `make`, the user's object."""

    backend = "pettingzoo"
    reason = "it is a multi-agent environment"

    def __init__(
        self, sample: Any, make: Callable[[], Any] | None, env_id: str | None, limit: int | None
    ) -> None:
        super().__init__(sample, make)
        self.id, self._limit, self.has_time_limit = env_id, limit, limit is not None
        known = env_id.rpartition(":")[2] if env_id else getattr(sample, "metadata", {}).get("name")
        self.name = known or type(sample).__name__
        self._sample = as_multi_agent(self.name, sample, limit)
        self.spaces, self.n_agents = self._sample.spaces(), len(self._sample.agent_indices)
        self.is_turn_based = isinstance(self._sample, TurnBasedEnv)

    def probe(self, seed: int) -> Probe:
        return MultiAgentProbe(self._sample, seed)

    def _vectorizer(self, codec: StepCodec, opponents: Opponents | None, workers: int) -> Vectorize:
        if opponents is None and self.is_turn_based:
            raise FastRLError(f"{self.name} is played in turns, which needs self_play")
        if opponents is not None and workers:
            raise FastRLError("self_play runs its opponents in this process: env_workers must be 0")
        return partial(_vectorize, self.name, self._limit, self.spaces, codec, opponents)
