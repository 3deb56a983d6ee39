"""EnvPool's environments, as something that can be opened."""

from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

import gymnasium

from fastrl._envs.adapter import AdaptedEnvs
from fastrl._envs.base import StepBuffers, VecEnv
from fastrl._envs.gymnasium_source import GymnasiumSource
from fastrl._envs.pool import PoolVectorEnv
from fastrl._envs.probing import Probe
from fastrl._envs.source import EnvSource, Request
from fastrl._errors import FastRLError, substitute
from fastrl._spaces import ObservationCodec
from fastrl._spaces.signals import SignalCodec

# A rough allowance, not a measurement: it only has to refuse counts that are far too large.
_POOL_BYTES_PER_ENV = 1 << 18


class PoolSource(EnvSource):
    backend = "envpool"
    reason = "as asked"

    def __init__(
        self, env_id: str, kwargs: Mapping[str, Any], limit: int | None, *, strict: bool
    ) -> None:
        self.id = self.name = env_id
        self._arguments, self._strict = (env_id, kwargs, limit), strict
        with closing(PoolVectorEnv(*self._arguments, count=1, threads=1)) as sample:
            self.spaces = (sample.single_observation_space, sample.single_action_space)
            self.has_time_limit = sample.has_time_limit

    def bytes_needed(self, count: int, workers: int) -> int:
        size = ObservationCodec(self.spaces[0]).size
        return StepBuffers.nbytes(count, size) + count * _POOL_BYTES_PER_ENV

    def open(self, count: int, request: Request) -> VecEnv:
        pool = PoolVectorEnv(*self._arguments, count, request.threads)
        return AdaptedEnvs(self.name, pool, request.codec, owned=True)

    def probe(self, seed: int) -> Probe:
        return Probe(
            self.name, PoolVectorEnv(*self._arguments, count=1, threads=1), self.spaces, seed
        )

    @cached_property
    def original(self) -> EnvSource:
        if self.name not in gymnasium.registry:
            return self
        try:
            source = GymnasiumSource(*self._arguments)
            SignalCodec(self.spaces).require_spaces(self.name, source.spaces)
        except FastRLError as error:
            problem = f"Gymnasium's {self.name} cannot be used to evaluate ({error})"
            substitute(problem, "EnvPool's", strict=self._strict)
            return self
        return source
