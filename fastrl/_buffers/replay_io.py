"""Saves a `Ring` as plain tensors that a ring of any size can load. See docs/checkpoints.md."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fastrl._buffers.ring import Ring, Steps
from fastrl._buffers.rollout import CPU, row_bytes
from fastrl._utils.errors import FastRLError, log
from fastrl.ops._device import gpu_of
from fastrl.ops._replay import FLAG_BITS, TERMINATED, TRUNCATED

_BYTES_AT_ONCE = 1 << 24
_FLAGS = ("terminated", "truncated", "breaks")


def export(ring: Ring, counts: Tensor) -> dict[str, Tensor]:
    """Returns the transitions that the ring held when it had these `counts`, on the CPU.

    Each environment instance may have added at most `ring.slack` transitions since then.
    """
    lengths = counts.clamp(max=ring.capacity)
    ends = lengths.cumsum(0)
    envs = torch.arange(ring.envs, device=ring.device).repeat_interleave(lengths)
    numbers = torch.arange(len(envs), device=ring.device) + (counts - ends)[envs]
    rows = envs * ring.slots + numbers % ring.slots
    codes = ring.codes[rows]
    places = codes >> FLAG_BITS
    breaks = (places > 0) | (numbers + 1 == counts[envs])
    following = envs[breaks] * ring.slots + (numbers[breaks] + 1) % ring.slots
    pooled = ring.pool[0][(places[breaks] - 1).clamp(min=0)]
    finals = pooled.where(places[breaks, None] > 0, ring.storage["observations"][following])
    stored = {
        "lengths": lengths,
        "rewards": ring.rewards[rows],
        "terminated": codes & TERMINATED != 0,
        "truncated": codes & TRUNCATED != 0,
        "breaks": breaks,
        "final_observations": finals,
    }
    fields = {name: tensor[rows].cpu() for name, tensor in ring.storage.items()}
    return {name: tensor.cpu() for name, tensor in stored.items()} | fields


def _require_compatible(ring: Ring, stored: Mapping[str, Tensor]) -> None:
    def require(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if name not in stored:
            raise FastRLError(f"the stored replay buffer has no {name}")
        if (stored[name].shape, stored[name].dtype) != (shape, dtype):
            raise FastRLError(
                f"the stored replay buffer's {name} is {stored[name].dtype} of shape"
                f" {list(stored[name].shape)}, where {dtype} of shape {list(shape)} would fit"
            )

    require("lengths", (stored["lengths"].numel() if "lengths" in stored else 0,), torch.int64)
    lengths = stored["lengths"]
    total = sum(lengths.tolist())
    require("rewards", (total,), torch.float32)
    for name in _FLAGS:
        require(name, (total,), torch.bool)
    for name, tensor in ring.storage.items():
        require(name, (total, tensor.shape[1]), tensor.dtype)
    finals = ring.pool[0]
    require("final_observations", (int(stored["breaks"].sum()), finals.shape[1]), finals.dtype)
    if (lengths < 0).any() or not stored["breaks"][lengths.cumsum(0)[lengths > 0] - 1].all():
        raise FastRLError("the stored replay buffer's lengths do not fit its breaks")
    expected = {"lengths", "rewards", *_FLAGS, "final_observations", *ring.storage}
    for name in stored.keys() - expected:
        raise FastRLError(f"the stored replay buffer has {name}, and this one does not")


def restore(ring: Ring, stored: Mapping[str, Tensor]) -> None:
    """Replaces the ring's content with what `export` returned.

    If the number of environment instances differs, each gets an equal run of the transitions.
    """
    _require_compatible(ring, stored)
    lengths, total = stored["lengths"], len(stored["rewards"])
    ends = lengths.cumsum(0)
    if len(lengths) != ring.envs:
        ends = torch.arange(1, ring.envs + 1, device="cpu") * total // ring.envs
        lengths = ends.diff(prepend=ends.new_zeros(1))
    lengths = lengths.clamp(max=ring.capacity)
    if (kept := int(lengths.sum())) < total:
        log.warning(f"the replay buffer holds only {kept:,} of the {total:,} stored transitions")
    # A GPU would add the transitions one step at a time, so they are laid out on the host first.
    is_on_gpu = ring.device != CPU and gpu_of(CPU) is None
    host = (
        Ring(ring.capacity * ring.envs, ring.envs, ring.fields, CPU, ring.slack)
        if is_on_gpu
        else ring
    )
    host.clear()
    places, longest = stored["breaks"].cumsum(0) - 1, int(lengths.max())
    chunk = math.ceil(_BYTES_AT_ONCE / (ring.envs * row_bytes(ring.fields)))
    for first in range(0, longest, chunk):
        steps = torch.arange(first, min(first + chunk, longest), device="cpu")[:, None]
        rows = (ends - lengths + steps).clamp(max=total - 1)
        following = stored["observations"][(rows + 1).clamp(max=total - 1)]
        breaks = stored["breaks"][rows]
        following[breaks] = stored["final_observations"][places[rows[breaks]]]
        fields = {name: stored[name][rows] for name in ring.storage}
        outcome = (stored[name][rows] for name in ("rewards", "terminated", "truncated"))
        host.bind_add(Steps._make((fields, following, *outcome, steps < lengths)))()
    if is_on_gpu:
        for target, source in zip(
            (*ring.state, *ring.storage.values()),
            (*host.state, *host.storage.values()),
            strict=True,
        ):
            target.copy_(source)
        ring.replace_pool(*(tensor.to(ring.device) for tensor in host.pool))
