"""What the ranks of one agent know of each other, and the state that differs between them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl._distributed.base import Communicator
from fastrl._distributed.launch import SWITCH
from fastrl._envs.spaces import Array
from fastrl._models.backend import Backend
from fastrl._utils.errors import log
from fastrl._utils.extension import core

_RANK_IN_A_NAME = re.compile(r"(?<=\.)rank(\d+)\.")


class RankInfo(NamedTuple):
    envs_before: int
    """How many environments the lower ranks have."""
    envs: int
    """How many environments all ranks have."""
    round_alike: bool
    """Whether one gradient gives every rank the same step, to the bit."""
    has_callbacks: bool
    runs_user_code: bool
    """Whether the user's code runs between updates on any rank."""


def all_gather_rank_info(
    backend: Backend, envs: int, seed: int, *, callbacks: bool, iterated: bool
) -> RankInfo:
    comm, machine = backend.comm, (backend.gpu is None, core.isa(), backend.update)
    counts, seeds, machines, has_callbacks, is_iterated = zip(
        *comm.gather((envs, seed, machine, callbacks, iterated)), strict=True
    )
    if len(set(seeds)) > 1:
        log.warning(
            "the ranks have different seeds, but train one agent, from rank 0's weights. One seed"
            " gives each rank its own episodes; to train an agent each, set %s=0",
            SWITCH,
        )
    comm.all_on_gpus = not any(on_cpu for on_cpu, *_ in machines)
    runs_user_code = any(has_callbacks + is_iterated)
    return RankInfo(
        sum(counts[: comm.rank]),
        sum(counts),
        len(set(machines)) == 1,
        any(has_callbacks),
        runs_user_code,
    )


def copy_from_root(comm: Communicator, tensors: Mapping[str, Tensor]) -> None:
    """Overwrites the tensors with rank 0's. They travel as bytes, since torch pickles slowly, and
    would send a view's whole storage.
    """

    def as_bytes() -> list[Array]:
        flat = (tensor.detach().cpu().contiguous().view(-1) for tensor in tensors.values())
        return [values.view(torch.uint8).numpy() for values in flat]

    for tensor, content in zip(tensors.values(), comm.from_root(as_bytes), strict=True):
        if comm.rank and content.size:
            tensor.detach().copy_(torch.from_numpy(content).view(tensor.dtype).view(tensor.shape))


class RankStates(NamedTuple):
    """The per-rank tensors of several ranks, as arrays, which are many times faster to send.

    Rank 0's have names such as `episodes.state`, and rank 1's such as `episodes.rank1.state`.
    """

    ranks: int
    arrays: dict[str, Array]

    @classmethod
    def of_one(cls, tensors: Mapping[str, Tensor], rank: int = 0) -> "RankStates":
        mark = f".rank{rank}." if rank else "."
        return cls(1, {n.replace(".", mark, 1): t.cpu().numpy().copy() for n, t in tensors.items()})

    def merged(self, other: "RankStates") -> "RankStates":
        return RankStates(self.ranks + other.ranks, self.arrays | other.arrays)

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array) for name, array in self.arrays.items()}

    def of_rank(self, rank: int, prefix: str) -> dict[str, Tensor]:
        def rank_of(name: str) -> int:
            match = _RANK_IN_A_NAME.match(name, len(prefix))
            return int(match[1]) if match else 0

        return {
            _RANK_IN_A_NAME.sub("", name, 1).removeprefix(prefix): torch.tensor(array)
            for name, array in self.arrays.items()
            if name.startswith(prefix) and rank_of(name) == rank
        }
