"""The environments of a population, which one launch takes through a whole rollout."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fastrl._collect.base import RECENT_EPISODES
from fastrl._collect.cuda import first_fault
from fastrl._collect.native_on_gpu import NativeOnGpu
from fastrl._envs.native.factory import NativeFactory
from fastrl._envs.native.state import describe_native, restore_state, save_state
from fastrl._envs.native.vec_env import NativeEnvs
from fastrl._envs.scores import Totals
from fastrl._experiments.lockstep.networks import StackedNetwork
from fastrl._training.internals import AgentInternals
from fastrl._utils.seeding import RngStream, first_env_seed, stream_key
from fastrl.ops._device import Gpu
from fastrl.ops._rollout import (
    ENTRIES_PER_EPISODE,
    RECORDED,
    SUMMARIZE,
    SUMMARIZED,
    SUMMARY_COUNTS,
)


def stacked_keys(seeds: Sequence[int], stream: RngStream, gpu: Gpu) -> Tensor:
    """Each member's key as the kernels take it: an int64 with the same bits."""
    keys = np.array([stream_key(seed, stream) for seed in seeds], np.uint64)
    return torch.from_numpy(keys.view(np.int64)).to(gpu.device)


class StackedEpisodes:
    """Each member's `n_envs` instances, and its latest finished episodes, all on the device."""

    def __init__(self, like: AgentInternals, seeds: Sequence[int], gpu: Gpu) -> None:
        factory, members, n_envs = like.require_env_factory(), len(seeds), like.settings.n_envs
        assert isinstance(factory, NativeFactory)
        self._gpu, self._description = gpu, describe_native(factory.task)
        self._keys = stacked_keys(seeds, RngStream.TRAINING_ACTIONS, gpu)
        host = NativeEnvs(factory.task, members * n_envs, like.backend.threads)
        self._envs = NativeOnGpu(host, like.policy.actions, gpu)
        step = like.trainer.counters.vector_steps
        firsts = [first_env_seed(seed, RngStream.TRAINING_ENVS, step) for seed in seeds]
        self._envs.reset_each(np.add.outer(firsts, np.arange(n_envs)).astype(np.uint32).ravel())

        self.observations = self._envs.latest.observations.view(members, n_envs, -1)
        self.tensors = {
            "records": self._envs.records.view(members, n_envs, -1),
            "observations": self.observations,
            "returns": self._keys.new_zeros((members, n_envs), dtype=torch.float64),
            "lengths": self._keys.new_zeros((members, n_envs)),
        }
        self.recent = self._keys.new_zeros((members, RECENT_EPISODES, 2), dtype=torch.float64)
        """The returns and lengths of the latest episodes, with the newest last."""
        self.recent_counts, self.counts = np.zeros((2, members), np.int64)

    def collect(
        self, actor: StackedNetwork, buffer: Mapping[str, Tensor], first_step: int
    ) -> tuple[np.ndarray, bool]:
        """Fills the buffer, whose fields are [members, steps, envs, ...], and waits for it.

        Returns which members had a step that was not finite, and whether a time limit struck.
        """
        gpu, noise = self._gpu, (self._keys, 0, first_step)
        sampled = [buffer[name] for name in ("observations", "actions", "log_probs")]
        running = [self.tensors[name].view(-1) for name in ("returns", "lengths")]
        recorded = [*(buffer[name] for name in RECORDED), *running]
        self._envs.compiled.collect(actor.compiled, *noise, *sampled, recorded, gpu.stream())

        fields = [buffer[name].flatten(1, 2) for name in SUMMARIZED]
        members, rows = fields[0].shape
        most = min(rows, RECENT_EPISODES)
        summary = self.recent.new_zeros((members, SUMMARY_COUNTS + ENTRIES_PER_EPISODE * most))
        SUMMARIZE(gpu, fields, *self._keys.new_empty((2, members, rows)), summary)
        counts = gpu.read_later(summary[:, :SUMMARY_COUNTS].contiguous())

        # Each member's window over its earlier and its new episodes moves on by the new ones.
        listed = summary[:, SUMMARY_COUNTS:].unflatten(1, (most, ENTRIES_PER_EPISODE))[..., 1:3]
        shifts = summary[:, SUMMARY_COUNTS - 1, None].clamp(max=most).long()
        places = shifts + torch.arange(RECENT_EPISODES, device=gpu.device)
        joined = torch.cat([self.recent, listed], 1)
        self.recent = joined.gather(1, places[..., None].expand(-1, -1, 2))

        faulty, _, truncated, ended = counts().astype(np.int64).T
        self.counts += ended
        self.recent_counts = np.minimum(self.recent_counts + ended, RECENT_EPISODES)
        return faulty > 0, bool(truncated.any())

    def fault(self, member: int, buffer: Mapping[str, Tensor], first_step: int) -> Exception:
        faults, log_probs = buffer["faults"][member], buffer["log_probs"][member]
        return first_fault(self._envs, faults, log_probs, first_step)

    def stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """One member's part of `self.tensors`, on the host, as a checkpoint holds it."""
        arrays = (tensors[name].numpy() for name in ("records", "observations"))
        state = torch.frombuffer(
            bytearray(save_state(self._description, *arrays)), dtype=torch.uint8
        )
        running = {f"episodes.{name}": tensors[name] for name in ("returns", "lengths")}
        return {"episodes.state": state, **running}

    def load(self, member: int, stored: Mapping[str, Tensor], recent: Sequence[Totals]) -> None:
        """The inverse of `stored`. If that has no episodes in progress, the present ones stay."""
        window = np.zeros((RECENT_EPISODES, 2))
        window[RECENT_EPISODES - len(recent) :] = np.reshape(recent, (-1, 2))
        self.recent[member].copy_(torch.from_numpy(window))
        self.recent_counts[member] = len(recent)
        if "episodes.state" not in stored:
            return
        host = {n: torch.empty_like(t[member], device="cpu") for n, t in self.tensors.items()}
        state = stored["episodes.state"].numpy().tobytes()
        restore_state(
            self._description, host["records"].numpy(), host["observations"].numpy(), state
        )
        host |= {name: stored[f"episodes.{name}"] for name in ("returns", "lengths")}
        for name, tensor in host.items():
            self.tensors[name][member].copy_(tensor)

    def totals(self, member: int, window: np.ndarray) -> list[Totals]:
        """A member's latest episodes, from its row of `recent` on the host."""
        rows = window[RECENT_EPISODES - self.recent_counts[member] :].tolist()
        return [(total, int(length)) for total, length in rows]
