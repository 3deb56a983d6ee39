"""A module's layers on the CPU's compiled kernels, over the module's own parameters."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl._buffers.rollout import CPU, RolloutBuffer
from fastrl._envs.spaces.step_codec import width
from fastrl._models.distributions import Distribution, Tensors
from fastrl._models.inputs import InputSpec
from fastrl._models.losses.base import Loss
from fastrl._models.modules.actor_critic import ActorCritic
from fastrl._models.networks.base import Backward, Network, SavedForward
from fastrl._models.networks.layer_graph import LayerGraph
from fastrl._models.networks.tracing import trace
from fastrl._models.optim import ComputeGradients
from fastrl._utils.extension import core
from fastrl._utils.resources import require_memory
from fastrl.ops._library import dense


def row_layout(input_spec: InputSpec, heads: Collection[str]) -> tuple[int, int, int]:
    """Returns the size of an input vector, and the start and the size of its action mask."""
    return (
        input_spec.row_size,
        input_spec.mask.start,
        width(input_spec.mask) if "policy" in heads else 0,
    )


class _BoundLoss(NamedTuple):
    loss: Loss
    buffer: RolloutBuffer
    order: Tensor
    compiled: core.NetworkLoss | None


class NativeNetwork(Network):
    def __init__(
        self,
        module: ActorCritic,
        head_sizes: Mapping[str, int],
        input_spec: InputSpec,
        threads: int,
        graph: LayerGraph | None = None,
    ) -> None:
        """Without a `graph` of its layers, the module is traced."""
        super().__init__(module, head_sizes, input_spec, CPU)
        self._threads, self._fisher_rows = threads, 0
        self._bound: _BoundLoss | None = None
        """The latest loss. With small rollouts, binding it again would take longer than the step.
        """
        self._fisher: core.NetworkFisher | None = None
        self._named_tensors = super().named_tensors()
        self._graph = graph or trace(module, list(head_sizes), input_spec)
        shift, scale, limit = input_spec.scaler or (None, None, None)
        self._compiled = core.Network(
            self._graph.compiled(input_spec.size, dict(module.named_parameters()), self.parameters),
            self._graph.outputs,
            self.gradients,
            shift,
            scale,
            limit,
            row_layout(input_spec, head_sizes),
            input_spec.continues_sequence,
            threads,
        )

    def _of_same_kind(self, module: ActorCritic, input_spec: InputSpec) -> Network:
        return NativeNetwork(module, self.head_sizes, input_spec, self._threads, self._graph)

    def use_bfloat16(self) -> None:
        """Wide layers then multiply in bfloat16, but only in the passes that lead to gradients."""
        self._compiled.use_bfloat16()

    def named_tensors(self) -> dict[str, Tensor]:
        """A run takes several snapshots a second, and the built-in module never changes."""
        return dict(self._named_tensors)

    @property
    def is_compiled(self) -> bool:
        return True

    def forward_in_order(self, inputs: Tensor, heads: Collection[str]) -> dict[str, Tensor]:
        outputs = {h: inputs.new_empty((len(inputs), self.head_sizes[h])) for h in heads}
        forward = self.compiled_forward(inputs, outputs)
        if self.input_spec.hidden_states and len(inputs):
            forward.run_on(torch.arange(len(inputs), device=CPU), 0, len(inputs))
        else:
            forward.run()
        return outputs

    def bind_forward(self, inputs: Tensor, outputs: Tensors) -> Callable[[], None]:
        return self.compiled_forward(inputs, outputs).run

    def bind_forward_on(
        self, inputs: Tensor, outputs: Tensors, order: Tensor
    ) -> Callable[[int, int], None]:
        return partial(self.compiled_forward(inputs, outputs).run_on, order)

    def bind_saved_forward(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors
    ) -> SavedForward:
        size = len(inputs) * self._compiled.activation_bytes_per_row()
        require_memory(size, f"the activations of {len(inputs):,} samples (batch_size)")
        return core.NetworkSavedForward(self._compiled, inputs, outputs, output_gradients)

    def bind_input_gradients(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors, input_gradients: Tensor
    ) -> Callable[[], None]:
        return core.NetworkInputGradients(
            self._compiled, inputs, outputs, output_gradients, input_gradients
        ).run

    def bind_fisher(
        self, distribution: Distribution, inputs: Tensor, rows: Tensor
    ) -> Callable[[Tensor], None]:
        if len(rows) > self._fisher_rows:
            what = f"Fisher products on {len(rows):,} samples (sub_sampling_factor)"
            require_memory(len(rows) * self._compiled.activation_bytes_per_row(), what)
            self._fisher_rows = len(rows)
        self._fisher = self._fisher or core.NetworkFisher(self._compiled, distribution.segments)
        self._fisher.linearize(inputs, rows)
        return self._fisher.multiply

    def compiled_forward(self, inputs: Tensor, outputs: Tensors) -> core.NetworkForward:
        return core.NetworkForward(self._compiled, inputs, outputs)

    def vjp(
        self, inputs: Tensor, heads: Collection[str], *, to_inputs: bool = False
    ) -> tuple[Tensors, Backward]:
        def backward(output_gradients: Tensors) -> Tensor | None:
            input_gradients = (
                inputs.new_empty((len(inputs), self.input_spec.size)) if to_inputs else None
            )
            gradients = {head: dense(g) for head, g in output_gradients.items()}
            self._compiled.backward(inputs, gradients, input_gradients)
            return input_gradients

        return self.forward_in_order(inputs, heads), backward

    def bind_loss(
        self,
        loss: Loss,
        rollout: RolloutBuffer,
        order: Tensor,
        *,
        differentiate: bool = True,
    ) -> ComputeGradients:
        bound = self._bound
        if not (bound and bound.buffer is rollout and bound.order is order and bound.loss == loss):
            inputs = rollout["observations"].flatten(0, 1)
            fields = {name: rollout[name].flatten(0, 1) for name in loss.fields}
            compiled = loss.compile(self._compiled, inputs, order, fields)
            bound = self._bound = _BoundLoss(loss, rollout, order, compiled)
        if bound.compiled is None:
            return super().bind_loss(loss, rollout, order, differentiate=differentiate)
        return bound.compiled.differentiate if differentiate else bound.compiled.measure
