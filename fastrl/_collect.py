"""Runs a policy in environments. It knows nothing of the algorithm."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._callbacks import Episode
from fastrl._compiled import core
from fastrl._distributions import POLICY_NOT_FINITE
from fastrl._envs.base import Info, VecEnv
from fastrl._envs.checked import CheckedEnvs
from fastrl._envs.native import NativeEnvs
from fastrl._errors import FastRLError, RunError
from fastrl._nets.native import NativeNetwork
from fastrl._policy import Policy
from fastrl._rollout import Rollout
from fastrl._seeds import Purpose, first_env_seed, stream_key
from fastrl._spaces import Array
from fastrl._storage import Fields, RolloutBuffer, allocate

_RECENT_EPISODES = 100
_RECORDED = ("observations", "rewards", "terminated", "truncated", "valid")


def collected_fields(policy: Policy) -> Fields:
    return {
        "observations": ((policy.input_size,), torch.float32),
        "rewards": ((), torch.float32),
        **dict.fromkeys(("terminated", "truncated", "valid"), ((), torch.bool)),
        **policy.distribution.fields,
    }


class _Harvest(NamedTuple):
    rows: int
    episodes: int
    latest: list[tuple[int, int, tuple[float, int]]]
    """The step, the environment and the totals of the last episodes to end."""

    def merged(self, other: "_Harvest") -> "_Harvest":
        latest = sorted(self.latest + other.latest)[-_RECENT_EPISODES:]
        return _Harvest(self.rows + other.rows, self.episodes + other.episodes, latest)


class Experience:
    """What all ranks have collected, and how the latest episodes went. It outlives a collector."""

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
        self._unchecked, self._envs = envs, CheckedEnvs(envs)
        self._buffer, self._experience, self._seed = buffer, experience, seed
        self._decode, self._comm, self._first_env = policy.actions.decode, policy.comm, 0
        distribution = policy.distribution
        outputs = {head: allocate((envs.count, distribution.size)) for head in distribution.heads}
        key = stream_key(seed, Purpose.TRAINING_ACTIONS)
        self._sampler = distribution.sampler(
            outputs, buffer["actions"], buffer["log_probs"], key, threads
        )
        self._running = {
            "returns": allocate((envs.count,), torch.float64),
            "lengths": allocate((envs.count,), torch.int64),
        }
        self._recorder: core.Recorder | None = None
        actor, observations = policy.actor, self._envs.observations
        if isinstance(actor, NativeNetwork) and isinstance(envs, NativeEnvs):
            forward = actor.compiled_forward(observations, outputs)
            self._drive = partial(Collector._drive_natively, forward=forward, envs=envs.compiled)
        else:
            bound = actor.bind_forward(observations, outputs)
            self._drive = partial(Collector._drive_from_python, forward=bound)

    def follow(self, envs_before: int) -> None:
        """Takes the seeds and the noise that come after those of the lower ranks' environments."""
        self._first_env = envs_before
        self._sampler.start_streams_at(envs_before)

    @property
    def has_episodes(self) -> bool:
        return self._recorder is not None

    def restart_episodes(self) -> None:
        """The next rollout begins with a reset."""
        self._recorder = None

    def state(self) -> dict[str, Tensor]:
        """The episodes in progress, or nothing if they cannot be stored."""
        state = None if self._recorder is None else self._unchecked.state()
        if state is None:
            return {}
        return {name: torch.from_numpy(array) for name, array in state.items()} | self._running

    def restore(self, state: Mapping[str, Tensor]) -> None:
        try:
            self._unchecked.restore({name: tensor.numpy() for name, tensor in state.items()})
            for name, tensor in self._running.items():
                tensor.copy_(state[name])
        except FastRLError:
            raise
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise FastRLError(f"it is damaged: {error!r}") from None
        self._envs.steps = self._experience.vector_steps
        self._recorder = self._new_recorder()

    def _new_recorder(self) -> core.Recorder:
        fields = (self._buffer[name] for name in _RECORDED)
        return core.Recorder(self._envs.compiled, *fields, *self._running.values())

    def collect(self, ended: list[Episode] | None = None) -> Rollout:
        """Adds the episodes that end to `ended`, if that is given."""
        buffer, envs, experience = self._buffer, self._envs, self._experience
        # If this rollout fails, the environments are in no known state, and the next one resets.
        recorder, self._recorder = self._recorder, None
        continues = recorder is not None
        if recorder is None:
            seed = first_env_seed(self._seed, Purpose.TRAINING_ENVS, experience.vector_steps)
            envs.reset(seed + self._first_env)
            for tensor in self._running.values():
                tensor.zero_()
            recorder = self._new_recorder()

        infos: list[Info] = []
        self._unchecked.keep_final_infos(None if ended is None else infos)
        self._drive(self, recorder)
        self._recorder = recorder

        episodes, truncated_rows, final_bytes = recorder.take_endings()
        final_observations = np.frombuffer(final_bytes, np.float32)
        rows = np.flatnonzero(buffer["valid"].numpy())
        self._count(len(rows), episodes)
        if ended is not None:
            ended += self._describe(episodes, infos)
        return Rollout(
            buffer,
            torch.from_numpy(rows),
            envs.observations,
            torch.from_numpy(np.array(truncated_rows, np.int64)),
            torch.from_numpy(final_observations.reshape(-1, envs.observations.shape[1])),
            continues,
        )

    def _count(self, rows: int, totals: list[tuple[float, int]]) -> None:
        """As one process would, that had the environments of all ranks."""
        episodes = len(totals)
        if self._comm.size > 1:
            steps, indices = (axis[-_RECENT_EPISODES:] for axis in self._endings())
            places = steps.tolist(), (indices + self._first_env).tolist()
            own = list(zip(*places, totals[-_RECENT_EPISODES:], strict=True))
            rows, episodes, latest = self._comm.reduce(
                _Harvest(rows, episodes, own), _Harvest.merged
            )
            totals = [entry[-1] for entry in latest]
        experience = self._experience
        experience.timesteps += rows
        experience.vector_steps += self._buffer.n_steps
        experience.episodes += episodes
        experience.recent.extend(totals)

    def _endings(self) -> tuple[Array, ...]:
        """The steps and the environments, in the order of the rollout's rows, as the totals are."""
        terminated, truncated, valid = (self._buffer[name].numpy() for name in _RECORDED[2:])
        return np.nonzero((terminated | truncated) & valid)

    def _describe(self, totals: list[tuple[float, int]], infos: list[Info]) -> list[Episode]:
        terminated, (steps, indices) = self._buffer["terminated"].numpy(), self._endings()
        return [
            Episode(int(index), *total, bool(terminated[step, index]), info)
            for step, index, total, info in zip(
                steps, indices, totals, infos or [{} for _ in totals], strict=True
            )
        ]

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
