"""What algorithms may ask of a network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fastrl._errors import FastRLError
from fastrl._nets.modules import ActorCritic
from fastrl._normalize import ObservationScaler
from fastrl._objectives import Objective, Tensors
from fastrl._optim import Accumulate
from fastrl._storage import RolloutBuffer

Pullback = Callable[[Tensors], Tensor | None]


class Network(ABC):
    """A module whose trainable parameters are views of one flat buffer, with a flat gradient.

    Inputs are raw observations, as [rows, size] float32, on the CPU or on the network's device.
    `scaler`, if any, is applied on the way in.
    """

    def __init__(
        self,
        module: ActorCritic,
        head_sizes: Mapping[str, int],
        scaler: ObservationScaler | None,
        device: torch.device,
    ) -> None:
        self.module = module.to(device)
        self.head_sizes = dict(head_sizes)
        self._scaler = scaler
        self._trainable = {n: p for n, p in module.named_parameters() if p.requires_grad}
        if not self._trainable:
            raise FastRLError("the network has no trainable parameters")
        self.parameters = torch.cat([p.detach().reshape(-1) for p in self._trainable.values()])
        self.gradients = torch.zeros_like(self.parameters)
        for name, view in self.by_name(self.parameters).items():
            self._trainable[name].data = view

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a buffer that is laid out as `parameters` is."""
        pieces = flat.split([parameter.numel() for parameter in self._trainable.values()])
        return {
            name: piece.view(parameter.shape)
            for (name, parameter), piece in zip(self._trainable.items(), pieces, strict=True)
        }

    def forward(self, inputs: Tensor, heads: Collection[str]) -> dict[str, Tensor]:
        outputs = {
            head: inputs.new_empty((inputs.shape[0], self.head_sizes[head])) for head in heads
        }
        self.bind_forward(inputs, outputs)()
        return outputs

    @abstractmethod
    def bind_forward(self, inputs: Tensor, outputs: Tensors) -> Callable[[], None]:
        """A function that evaluates what `inputs` then holds into `outputs`."""

    @abstractmethod
    def linearize(
        self, inputs: Tensor, heads: Collection[str], *, to_inputs: bool = False
    ) -> tuple[Tensors, Pullback]:
        """The outputs, and the backward pass: it takes their gradients and sets `gradients`.

        With `to_inputs`, it also returns the gradient of the inputs as scaled.
        """

    def bind_objective(
        self, objective: Objective, rollout: RolloutBuffer, order: Tensor
    ) -> Accumulate:
        """accumulate(start, stop) sets `gradients` to the objective's on rows order[start:stop].

        It returns the values of the objective's `stat_names`.
        """

        def accumulate(start: int, stop: int) -> Any:
            batch = rollout.gather(order[start:stop], ("observations", *objective.fields))
            outputs, backward = self.linearize(batch.pop("observations"), objective.heads)
            gradients, stats = objective.gradients(outputs, batch)
            backward(gradients)
            return stats

        return accumulate
