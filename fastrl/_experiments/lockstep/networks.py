"""The networks, optimisers and normalisers of a population, stacked along a leading axis."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.rollout import allocate
from fastrl._config.ppo import PPOSettings
from fastrl._experiments.lockstep.coefficients import Table
from fastrl._models.modules.init import HIDDEN_GAIN, initial_values
from fastrl._models.modules.mlp import Mlp
from fastrl._models.networks.base import Network
from fastrl._models.networks.builder import POLICY_GAIN, VALUE_GAIN, InitSeed
from fastrl._models.networks.fused import layer_tree
from fastrl._models.networks.native import row_layout
from fastrl._models.normalizers import Scaling
from fastrl._utils.seeding import RngStream, stream_key
from fastrl.ops._adam import FIRST_STAT, MOST_STATS, AdamTensors
from fastrl.ops._device import Gpu

# The random stream of each part of an `ActorCritic`, and the gain of its last layer.
_PARTS = {
    "encoder": (InitSeed.TRUNK, HIDDEN_GAIN),
    "actor": (InitSeed.ACTOR, POLICY_GAIN),
    "critic": (InitSeed.CRITIC, VALUE_GAIN),
    "aux_critic": (InitSeed.AUXILIARY, VALUE_GAIN),
}


def _initial_weights(like: Network, settings: PPOSettings) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the tensors that `build_networks` would give an agent, and that are not all zero.

    Making the modules of each member would take several times as long.
    """
    for name, part in like.module.named_children():
        assert isinstance(part, Mlp)
        if name == "log_std_head":
            yield f"{name}.layers.0.bias", np.array(settings.log_std_init)
            continue
        stream, last_gain = _PARTS[name]
        rng = np.random.default_rng(stream_key(settings.seed, RngStream.WEIGHTS, stream))
        for index, layer in enumerate(part.layers):
            gain = last_gain if index == len(part.layers) - 1 else HIDDEN_GAIN
            for key, values in initial_values(layer, gain if settings.ortho_init else None, rng):
                yield f"{name}.layers.{index}.{key}", values
    if like.module.log_std is not None:
        yield "log_std", np.array(settings.log_std_init)


class StackedNetwork:
    """A network `like` an agent's for each member, with its optimiser's state."""

    def __init__(
        self,
        like: Network,
        optimizer_name: str,
        settings: Sequence[PPOSettings],
        scaling: Scaling | None,
        gpu: Gpu,
    ) -> None:
        members, log_std = len(settings), like.module.log_std
        self._prefix = f"algorithm.{optimizer_name}."
        self._shapes = {n: t.shape for n, t in like.by_name(like.parameters).items()}
        start = {"parameters": allocate((members, len(like.parameters)))}
        if log_std is not None and not log_std.requires_grad:
            start["constants"] = allocate((members, len(log_std)))
        arrays = {name: tensor.numpy() for name, tensor in self._weights(start).items()}
        for member, own in enumerate(settings):
            for name, values in _initial_weights(like, own):
                arrays[name][member] = values

        self.tensors = {name: tensor.to(gpu.device) for name, tensor in start.items()}
        """All that a checkpoint holds of this network, as flat tensors."""
        parameters = self.tensors["parameters"]
        means, squares = parameters.new_zeros((2, *parameters.shape))
        steps = parameters.new_zeros(members, dtype=torch.int64)
        self.tensors |= {"means": means, "squares": squares, "steps": steps}
        self.controls = Table(gpu, members, FIRST_STAT + MOST_STATS)
        self.adam = AdamTensors(parameters, means, squares, steps, self.controls.tensor)
        self.log_std = self._weights(self.tensors).get("log_std")
        self.compiled = gpu.module.FusedMlp(
            like.input_spec.size,
            *layer_tree(like.module),
            parameters,
            self.tensors.get("constants"),
            *(scaling or (None, None, None)),
            row_layout(like.input_spec, like.head_sizes),
        )

    def _by_name(self, flat: Tensor, prefix: str = "") -> dict[str, Tensor]:
        pieces = flat.split([shape.numel() for shape in self._shapes.values()], -1)
        return {
            prefix + name: piece.view(*flat.shape[:-1], *shape)
            for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)
        }

    def _weights(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        constants = {"log_std": tensors["constants"]} if "constants" in tensors else {}
        return self._by_name(tensors["parameters"]) | constants

    def stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Views under a checkpoint's names, of `self.tensors` or of one member's part of them."""
        return {
            **self._weights(tensors),
            f"{self._prefix}steps": tensors["steps"],
            **self._by_name(tensors["means"], f"{self._prefix}mean."),
            **self._by_name(tensors["squares"], f"{self._prefix}square."),
        }


class StackedMoments:
    """A `RunningMoments` for each member."""

    def __init__(self, name: str, members: int, size: int, gpu: Gpu) -> None:
        self._name, self._gpu = name, gpu
        self.count = torch.zeros(members, dtype=torch.float64, device=gpu.device)
        self.mean, self.variance = self.count.new_zeros((2, members, size))
        self.tensors = {"count": self.count, "mean": self.mean, "variance": self.variance}
        self.clear()

    def clear(self) -> None:
        self.count.zero_()
        self.mean.zero_()
        self.variance.fill_(1)

    def update(self, samples: Tensor) -> None:
        """`samples` is [members, ..., size]."""
        module, rows = self._gpu.module, samples.view(len(samples), -1, self.mean.shape[1])
        scratch = self.count.new_empty((len(rows), module.moments_scratch_size(*rows.shape[1:])))
        module.update_moments(*self.tensors.values(), rows, None, scratch, self._gpu.stream())

    @property
    def statistics(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance of a single column, as the advantage kernels take them."""
        return self.mean[:, 0], self.variance[:, 0]

    def stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {f"{self._name}.{name}": tensor for name, tensor in tensors.items()}


class StackedScaler(StackedMoments):
    """An `ObservationScaler` for each member. It standardises all of the inputs."""

    def __init__(self, like: Scaling, members: int, gpu: Gpu) -> None:
        super().__init__("obs_normalizer", members, len(like.shift), gpu)
        shift, scale = like.shift.new_zeros((2, *self.mean.shape))
        self.scaling = Scaling(shift, scale.fill_(1), like.limit.repeat(members, 1))
        self._chosen = torch.ones_like(self.mean, dtype=torch.bool)

    def update(self, samples: Tensor) -> None:
        super().update(samples)
        self.refresh(slice(None))

    def refresh(self, members: slice) -> None:
        tensors = (self.mean, self.variance, self._chosen, *self.scaling[:2])
        self._gpu.module.refresh_scaling(*(t[members] for t in tensors), self._gpu.stream())
