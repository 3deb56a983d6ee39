"""The compiled MLP as a Network."""

import math
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from fastrl._compiled import core
from fastrl._nets.base import Network, Pullback
from fastrl._nets.modules import ActorCritic, Mlp
from fastrl._normalize import OBSERVATION_CLIP, ObservationScaler
from fastrl._objectives import Objective, Tensors
from fastrl._optim import Accumulate
from fastrl._storage import CPU, RolloutBuffer
from fastrl.ops._library import dense


def _layer_tree(module: ActorCritic) -> tuple[list[tuple[int, int, str]], dict[str, int]]:
    """The (source, size, activation) of each layer, in parameter order, and each head's layer."""
    layers: list[tuple[int, int, str]] = []

    def chain(part: nn.Module, source: int) -> int:
        assert isinstance(part, Mlp)
        for size, activation in zip(part.sizes[1:], part.activations, strict=True):
            layers.append((source, size, activation))
            source = len(layers) - 1
        return source

    heads = {}
    if module.log_std is not None:
        heads["log_std"] = 0
        layers.append((core.NOTHING, len(module.log_std), "none"))
    features = core.INPUT if module.encoder is None else chain(module.encoder, core.INPUT)
    for head, part in (("policy", module.actor), ("value", module.critic)):
        if part is not None:
            heads[head] = chain(part, features)
    return layers, heads


class NativeNetwork(Network):
    def __init__(
        self,
        module: ActorCritic,
        head_sizes: Mapping[str, int],
        scaler: ObservationScaler | None,
        threads: int,
    ) -> None:
        super().__init__(module, head_sizes, scaler, CPU)
        self._mlp = core.Mlp(
            math.prod(module.input_shape),
            *_layer_tree(module),
            self.parameters,
            self.gradients,
            None if scaler is None else scaler.shift,
            None if scaler is None else scaler.scale,
            OBSERVATION_CLIP,
            threads,
        )

    def bind_forward(self, inputs: Tensor, outputs: Tensors) -> Callable[[], None]:
        return self.compiled_forward(inputs, outputs).run

    def compiled_forward(self, inputs: Tensor, outputs: Tensors) -> core.MlpForward:
        return core.MlpForward(self._mlp, inputs, outputs)

    def linearize(
        self, inputs: Tensor, heads: Collection[str], *, to_inputs: bool = False
    ) -> tuple[Tensors, Pullback]:
        def backward(output_gradients: Tensors) -> Tensor | None:
            input_gradients = torch.empty_like(inputs) if to_inputs else None
            tables = {head: dense(g) for head, g in output_gradients.items()}
            self._mlp.backward(inputs, tables, input_gradients)
            return input_gradients

        return self.forward(inputs, heads), backward

    def bind_objective(
        self, objective: Objective, rollout: RolloutBuffer, order: Tensor
    ) -> Accumulate:
        batch = objective.compiled({name: rollout[name].flatten(0, 1) for name in objective.fields})
        if batch is None:
            return super().bind_objective(objective, rollout, order)
        inputs = rollout["observations"].flatten(0, 1)
        return core.MlpPpoGradient(self._mlp, inputs, batch, order).run
