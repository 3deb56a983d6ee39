"""Runs a policy in environments. It knows nothing of the algorithm."""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from fastrl._compiled import core
from fastrl._distributions import POLICY_NOT_FINITE
from fastrl._envs.base import VecEnv
from fastrl._envs.checked import CheckedEnvs
from fastrl._envs.native import NativeEnvs
from fastrl._errors import RunError
from fastrl._nets.native import NativeNetwork
from fastrl._policy import Policy
from fastrl._rollout import Rollout
from fastrl._seeds import Purpose, first_env_seed, stream_key
from fastrl._storage import Fields, RolloutBuffer, allocate

_RECENT_EPISODES = 100
_RECORDED = ("observations", "rewards", "terminated", "truncated", "valid")


def collected_fields(policy: Policy) -> Fields:
    return {
        "observations": ((policy.observations.size,), torch.float32),
        "rewards": ((), torch.float32),
        **dict.fromkeys(("terminated", "truncated", "valid"), ((), torch.bool)),
        **policy.distribution.fields,
    }


class Experience:
    """How much has been collected, and how the latest episodes went. It outlives a collector."""

    def __init__(self) -> None:
        self.timesteps = 0
        self.vector_steps = 0
        self.episodes = 0
        self.recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_EPISODES)

    def report(self) -> dict[str, float | None]:
        means = [sum(column) / len(column) for column in zip(*self.recent, strict=True)]
        total, length = means or (None, None)
        return {"episode_return": total, "episode_length": length, "episodes": self.episodes}


class Collector:
    """Every buffer is bound once, so that a step costs a few calls and no allocation."""

    def __init__(
        self,
        policy: Policy,
        envs: VecEnv,
        buffer: RolloutBuffer,
        experience: Experience,
        seed: int,
        threads: int,
    ) -> None:
        self._envs = CheckedEnvs(envs)
        self._buffer, self._experience, self._seed = buffer, experience, seed
        self._decode = policy.actions.decode
        distribution = policy.distribution
        outputs = {head: allocate((envs.count, distribution.size)) for head in distribution.heads}
        key = stream_key(seed, Purpose.TRAINING_ACTIONS)
        self._sampler = distribution.sampler(
            outputs, buffer["actions"], buffer["log_probs"], key, threads
        )
        self._recorder: core.Recorder | None = None
        actor, observations = policy.actor, self._envs.observations
        if isinstance(actor, NativeNetwork) and isinstance(envs, NativeEnvs):
            forward = actor.compiled_forward(observations, outputs)
            self._drive = partial(Collector._drive_natively, forward=forward, envs=envs.compiled)
        else:
            bound = actor.bind_forward(observations, outputs)
            self._drive = partial(Collector._drive_from_python, forward=bound)

    def restart_episodes(self) -> None:
        """The next rollout begins with a reset."""
        self._recorder = None

    def collect(self) -> Rollout:
        buffer, envs, experience = self._buffer, self._envs, self._experience
        # If this rollout fails, the environments are in no known state, and the next one resets.
        recorder, self._recorder = self._recorder, None
        continues = recorder is not None
        if recorder is None:
            envs.reset(first_env_seed(self._seed, Purpose.TRAINING_ENVS, experience.vector_steps))
            recorder = core.Recorder(envs.compiled, *(buffer[name] for name in _RECORDED))

        self._drive(self, recorder)
        self._recorder = recorder

        episodes, truncated_rows, final_bytes = recorder.take_endings()
        final_observations = np.frombuffer(final_bytes, np.float32)
        rows = np.flatnonzero(buffer["valid"].numpy())
        experience.timesteps += len(rows)
        experience.vector_steps += buffer.n_steps
        experience.episodes += len(episodes)
        experience.recent.extend(episodes)
        return Rollout(
            buffer,
            torch.from_numpy(rows),
            envs.observations,
            torch.from_numpy(np.array(truncated_rows, np.int64)),
            torch.from_numpy(final_observations.reshape(-1, envs.observations.shape[1])),
            continues,
        )

    def _drive_from_python(self, recorder: core.Recorder, forward: Callable[[], None]) -> None:
        sample, decode, record = self._sampler.sample, self._decode, recorder.record
        envs, first_step = self._envs, self._experience.vector_steps
        recorder.begin()
        for step, actions in enumerate(self._buffer["actions"].numpy()):
            forward()
            if not sample(step, first_step + step):
                raise RunError(POLICY_NOT_FINITE)
            envs.step(decode(actions))
            record(step)

    def _drive_natively(
        self, recorder: core.Recorder, forward: core.MlpForward, envs: core.Envs
    ) -> None:
        fault = core.collect(forward, self._sampler, envs, recorder, self._experience.vector_steps)
        if fault is None:
            self._envs.steps += self._buffer.n_steps
            return
        step, in_envs = fault
        self._envs.steps += step + 1
        raise RunError(POLICY_NOT_FINITE) if in_envs is None else self._envs.fault(in_envs)
