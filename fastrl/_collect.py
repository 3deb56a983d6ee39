"""Runs a policy in Python environments. It knows nothing of the algorithm."""

from collections import deque

import numpy as np
import torch

from fastrl._compiled import core
from fastrl._envs.base import VecEnv
from fastrl._envs.checked import CheckedEnvs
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
        means = np.mean(self.recent, axis=0).tolist() if self.recent else (None, None)
        return {"episode_return": means[0], "episode_length": means[1], "episodes": self.episodes}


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
        self._forward = policy.actor.bind_forward(self._envs.observations, outputs)
        key = stream_key(seed, Purpose.TRAINING_ACTIONS)
        self._sample = distribution.bind_sampler(
            outputs, buffer["actions"], buffer["log_probs"], key, threads
        )
        self._recorder: core.Recorder | None = None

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

        forward, sample, decode, record = self._forward, self._sample, self._decode, recorder.record
        recorder.begin()
        for step, actions in enumerate(buffer["actions"].numpy()):
            forward()
            sample(step, experience.vector_steps + step)
            envs.step(decode(actions))
            record(step)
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
