"""torch's layers on a GPU, replayed as CUDA graphs.

Only the network's own passes are graphed. Gathering, the loss and Adam are a launch or a few each,
and stay outside, so that schedules and any loss work without capturing again.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl._models.distributions import Tensors
from fastrl._models.inputs import InputSpec
from fastrl._models.modules.actor_critic import ActorCritic
from fastrl._models.networks.base import Backward, Network, SavedForward
from fastrl._models.networks.torch_network import TorchNetwork
from fastrl.ops._graph import GraphRecorder

# A larger pass keeps the GPU busy anyway, and its graph would hold on to much memory.
_MOST_GRAPHED_ROWS = 1 << 15
# A graph's memory is never handed back, so only a few shapes that recur get one.
_MOST_SHAPES, _CALLS_TO_RECUR, _MOST_COUNTED_SHAPES = 4, 3, 64


class _GraphedSavedForward(NamedTuple):
    forward: Callable[[], None]
    backward: Callable[[], None]


class _StaticPass:
    """Fixed tensors for a pass whose caller brings new ones each time."""

    def __init__(
        self, network: Network, inputs: Tensor, heads: Collection[str], *, has_backward: bool
    ) -> None:
        self._inputs = torch.empty_like(inputs, memory_format=torch.contiguous_format)
        self._outputs = {h: inputs.new_empty((len(inputs), network.head_sizes[h])) for h in heads}
        if has_backward:
            self._gradients = {head: torch.zeros_like(out) for head, out in self._outputs.items()}
            tape = network.bind_saved_forward(self._inputs, self._outputs, self._gradients)
            self._forward, self._backward = tape.forward, tape.backward
        else:
            self._forward = network.bind_forward(self._inputs, self._outputs)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        """The outputs last until the next call."""
        self._inputs.copy_(inputs)
        self._forward()
        return dict(self._outputs)

    def backward(self, output_gradients: Tensors) -> None:
        for head, gradient in self._gradients.items():
            if head in output_gradients:
                gradient.copy_(output_gradients[head])
            else:
                gradient.zero_()
        self._backward()


class GraphedNetwork(TorchNetwork):
    """Passes over sequences stay eager, since their shapes depend on where episodes end."""

    def __init__(
        self,
        module: ActorCritic,
        head_sizes: Mapping[str, int],
        input_spec: InputSpec,
        graphs: GraphRecorder,
    ) -> None:
        super().__init__(module, head_sizes, input_spec, graphs.device)
        self._graphs = graphs
        self._passes: dict[tuple[object, ...], _StaticPass] = {}
        self._calls: Counter[tuple[object, ...]] = Counter()

    def _of_same_kind(self, module: ActorCritic, input_spec: InputSpec) -> Network:
        return GraphedNetwork(module, self.head_sizes, input_spec, self._graphs)

    def _can_graph(self, inputs: Tensor) -> bool:
        is_here = inputs.device == self.parameters.device
        return self._graphs.api is not None and is_here and 0 < len(inputs) <= _MOST_GRAPHED_ROWS

    def _graphed(self, inputs: Tensor, run: Callable[[], None]) -> Callable[[], None]:
        return self._graphs.graphed(run, module=self.module)[0] if self._can_graph(inputs) else run

    def _static_pass(
        self, inputs: Tensor, heads: Collection[str], *, has_backward: bool
    ) -> _StaticPass | None:
        if not self._can_graph(inputs):
            return None
        shape = (len(inputs), has_backward, *heads)
        if shape not in self._passes and len(self._passes) < _MOST_SHAPES:
            if len(self._calls) > _MOST_COUNTED_SHAPES:
                self._calls.clear()
            self._calls[shape] += 1
            if self._calls[shape] >= _CALLS_TO_RECUR:
                self._passes[shape] = _StaticPass(self, inputs, heads, has_backward=has_backward)
        return self._passes.get(shape)

    def bind_forward(self, inputs: Tensor, outputs: Tensors) -> Callable[[], None]:
        return self._graphed(inputs, super().bind_forward(inputs, outputs))

    def bind_input_gradients(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors, input_gradients: Tensor
    ) -> Callable[[], None]:
        run = super().bind_input_gradients(inputs, outputs, output_gradients, input_gradients)
        return self._graphed(inputs, run)

    def bind_saved_forward(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors
    ) -> SavedForward:
        tape = super().bind_saved_forward(inputs, outputs, output_gradients)
        if not self._can_graph(inputs):
            return tape
        return _GraphedSavedForward(
            *self._graphs.graphed(tape.forward, tape.backward, module=self.module)
        )

    def forward(self, inputs: Tensor, heads: Collection[str]) -> dict[str, Tensor]:
        if (static := self._static_pass(inputs, heads, has_backward=False)) is None:
            return super().forward(inputs, heads)
        return {head: output.clone() for head, output in static.forward(inputs).items()}

    def vjp(
        self, inputs: Tensor, heads: Collection[str], *, to_inputs: bool = False
    ) -> tuple[Tensors, Backward]:
        static = None
        if not (to_inputs or self.input_spec.hidden_states):
            static = self._static_pass(inputs, heads, has_backward=True)
        if static is None:
            return super().vjp(inputs, heads, to_inputs=to_inputs)
        return static.forward(inputs), static.backward
