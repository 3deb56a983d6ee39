"""Chooses the simulator of an Atari game that gets the standard preprocessing."""

from collections.abc import Mapping
from typing import Any

from fastrl._envs.factory import EnvFactory, EnvRequest
from fastrl._envs.gym.atari import FRAME_SKIP, MOST_NOOPS, SIDE, Game, start_action
from fastrl._envs.gym.atari_batch import BATCH_KWARGS, AtariBatch, ale_emulators, envpool_emulators
from fastrl._envs.gym.factory import GymnasiumFactory
from fastrl._envs.vec_env import StepBuffers, VecEnv
from fastrl._utils.errors import FastRLError
from fastrl._utils.resources import require_memory

_EMULATORS = {"ale": ale_emulators, "envpool": envpool_emulators}
# A rough allowance, not a measurement: it only has to refuse counts that are far too large.
_BYTES_PER_EMULATOR = 1 << 20


class AtariBatchFactory(EnvFactory):
    has_time_limit = True

    def __init__(self, game: Game, single: EnvFactory, backend: str, reason: str) -> None:
        self._game, self._single, self.backend, self.reason = game, single, backend, reason
        self.id, self.name, self.spaces = single.id, single.name, single.spaces

    def bytes_needed(self, count: int, workers: int) -> int:
        return StepBuffers.nbytes(count, SIDE * SIDE) + count * _BYTES_PER_EMULATOR

    def make(self, count: int, request: EnvRequest) -> VecEnv:
        self._require_observations_only(request.codec)
        require_memory(self.bytes_needed(count, 0), f"{count:,} environments (n_envs)")
        emulators = _EMULATORS[self.backend](self._game, count, request.threads)
        return AtariBatch(
            self.name, emulators, start_action(self._single.unwrapped), request.threads
        )

    @property
    def original(self) -> EnvFactory:
        return self._single


def _why_no_batch(game: Game, settings: Mapping[str, Any]) -> str | None:
    if settings.get("env_workers"):
        return "env_workers asks for processes"
    if settings.get("env_wrapper"):
        return "env_wrapper needs single environments"
    others = [key for key in game.kwargs if key not in BATCH_KWARGS]
    return f"only a single environment takes {others[0]}" if others else None


def _description(game: Game, settings: Mapping[str, Any]) -> str:
    sticky, clip = game.option("repeat_action_probability"), settings.get("reward_clip")
    return (
        f"Atari preprocessing: grey {SIDE} x {SIDE} frames in stacks of"
        f" {settings.get('frame_stack', 1)}, frame skip {FRAME_SKIP}, up to {MOST_NOOPS} no-ops,"
        f" FIRE on reset, {f'sticky actions {sticky}' if sticky else 'no sticky actions'}; training"
        f" ends an episode at each life{f' and clips rewards to {clip:g}' if clip else ''}, and"
        " returns are whole games' scores"
    )


def atari_factory(env: Any, settings: Mapping[str, Any]) -> EnvFactory:
    """`env` is resolved, and the agent's `settings` may omit their defaults."""
    backend = settings.get("env_backend", "auto")
    if not settings.get("atari_preprocessing"):
        raise FastRLError(f"env_backend {backend} runs only Atari games with atari_preprocessing")
    game = Game.of(env, settings.get("env_kwargs", {}), settings.get("max_episode_steps"))
    if backend not in ("auto", "gymnasium", *_EMULATORS):
        raise FastRLError(f"env_backend {backend} cannot run {env}: take ale, envpool or gymnasium")
    obstacle = _why_no_batch(game, settings)
    if obstacle and backend in _EMULATORS:
        raise FastRLError(f"env_backend {backend} cannot be used, since {obstacle}")

    description = _description(game, settings)
    reason = f"{obstacle or 'as asked'}. {description}"
    single = GymnasiumFactory(game.make, {}, None, reason, [game.make()])
    single.id = env
    if obstacle or backend == "gymnasium":
        return single
    if backend == "envpool":
        return AtariBatchFactory(game, single, backend, reason)
    return AtariBatchFactory(game, single, "ale", f"ale-py's vector environment. {description}")
