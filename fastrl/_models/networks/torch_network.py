"""Any torch module, on any device, as a Network."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from fastrl._envs.spaces.step_codec import width
from fastrl._models.distributions import Distribution, Tensors, masked
from fastrl._models.inputs import InputSpec
from fastrl._models.modules.actor_critic import ActorCritic
from fastrl._models.networks.base import Backward, Network, SavedForward
from fastrl._utils.errors import FastRLError

# These limit the activations that are held at once when a whole rollout is evaluated.
_ROWS_PER_FORWARD, _INPUTS_PER_FORWARD, _SEQUENCES_PER_FORWARD = 2048, 1 << 23, 256
# A GPU needs larger pieces to be busy: this many inputs, in at most this many samples.
_DEVICE_INPUTS, _DEVICE_ROWS = 1 << 22, 1 << 17


def _copy_outputs(found: Tensors, outputs: Tensors) -> None:
    for head, output in found.items():
        outputs[head].copy_(output.detach())


class _TorchSavedForward:
    def __init__(
        self,
        vjp: Callable[[], tuple[Tensors, Backward]],
        outputs: Tensors,
        gradients: Tensors,
    ) -> None:
        self._vjp, self._outputs, self._gradients = vjp, outputs, gradients

    def forward(self) -> None:
        found, self._backward = self._vjp()
        _copy_outputs(found, self._outputs)

    def backward(self) -> None:
        self._backward(self._gradients)
        # An autograd graph that is still alive would tie the next pass to this one's CUDA stream.
        del self._backward


class TorchNetwork(Network):
    """Runs the module in training mode for gradients, and in evaluation mode otherwise."""

    def _of_same_kind(self, module: ActorCritic, input_spec: InputSpec) -> Network:
        return TorchNetwork(module, self.head_sizes, input_spec, self.parameters.device)

    def bind_forward(self, inputs: Tensor, outputs: Tensors) -> Callable[[], None]:
        size = max(min(_ROWS_PER_FORWARD, _INPUTS_PER_FORWARD // self.input_spec.size), 1)
        if not self.parameters.is_cpu:
            size = max(size, min(_DEVICE_INPUTS // self.input_spec.size, _DEVICE_ROWS))
        pieces = [slice(at, at + size) for at in range(0, len(inputs), size)]
        views = [(inputs[rows], {h: out[rows] for h, out in outputs.items()}) for rows in pieces]

        def run() -> None:
            for rows, targets in views:
                for head, output in self.evaluate(rows, targets).items():
                    targets[head].copy_(output)

        return run

    def bind_forward_on(
        self, inputs: Tensor, outputs: Tensors, order: Tensor
    ) -> Callable[[int, int], None]:
        def run(start: int, stop: int) -> None:
            rows = order[start:stop]
            for head, output in self.forward_in_order(inputs[rows], outputs).items():
                outputs[head].index_copy_(0, rows, output)

        return run

    def forward_in_order(self, inputs: Tensor, heads: Collection[str]) -> dict[str, Tensor]:
        if (sequence_mask := self.sequence_mask(inputs)) is None or not len(inputs):
            return self.forward(inputs, heads)
        cuts = (
            (~sequence_mask).nonzero()[_SEQUENCES_PER_FORWARD::_SEQUENCES_PER_FORWARD, 0].tolist()
        )
        found = [self.evaluate(rows, heads, in_order=True) for rows in inputs.tensor_split(cuts)]
        return {head: torch.cat([part[head] for part in found]).to(inputs.device) for head in heads}

    def evaluate(
        self, inputs: Tensor, heads: Collection[str], *, in_order: bool = False
    ) -> dict[str, Tensor]:
        """Returns contiguous outputs on the network's device, without a gradient."""
        if self.module.training:
            self.module.eval()
        with torch.no_grad():
            rows = inputs.to(self.parameters.device)
            outputs = self._run(rows, self.input_spec.inputs(rows), heads, in_order=in_order)
            return {head: output.detach().contiguous() for head, output in outputs.items()}

    def vjp(
        self, inputs: Tensor, heads: Collection[str], *, to_inputs: bool = False
    ) -> tuple[Tensors, Backward]:
        return self._eager_vjp(inputs, heads, to_inputs=to_inputs)

    def _eager_vjp(
        self, inputs: Tensor, heads: Collection[str], *, to_inputs: bool = False
    ) -> tuple[Tensors, Backward]:
        if self.module.training != self.has_training_mode:
            self.module.train(self.has_training_mode)
        rows = inputs.to(self.parameters.device)
        scaled = self.input_spec.inputs(rows).requires_grad_(to_inputs)
        with torch.enable_grad():
            outputs = self._run(rows, scaled, heads, in_order=True)

        def backward(output_gradients: Tensors) -> Tensor | None:
            # This avoids `.grad`, which a user's zero_grad() would disconnect from the flat tensor.
            live = [head for head in output_gradients if outputs[head].requires_grad]
            if not live:
                self.gradients.zero_()
                return torch.zeros_like(scaled) if to_inputs else None
            gradients = torch.autograd.grad(
                [outputs[head] for head in live],
                [*self._trainable.values(), *([scaled] if to_inputs else [])],
                [output_gradients[head] for head in live],
                materialize_grads=True,
            )
            self._set_gradients(gradients[: len(self._trainable)])
            return gradients[-1] if to_inputs else None

        return outputs, backward

    def bind_saved_forward(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors
    ) -> SavedForward:
        return _TorchSavedForward(
            partial(self._eager_vjp, inputs, outputs), outputs, output_gradients
        )

    def bind_input_gradients(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors, input_gradients: Tensor
    ) -> Callable[[], None]:
        def run() -> None:
            self.module.eval()
            scaled = self.input_spec.inputs(inputs).requires_grad_()
            with torch.enable_grad():
                found = self.module(scaled.clone(), outputs)
            live = [head for head in found if found[head].requires_grad]
            seeds = [output_gradients[head] for head in live]
            (whole,) = torch.autograd.grad(
                [found[head] for head in live], scaled, seeds, materialize_grads=True
            )
            input_gradients.copy_(whole.detach()[:, -input_gradients.shape[1] :])
            _copy_outputs(found, outputs)

        return run

    def _set_gradients(self, gradients: Sequence[Tensor]) -> None:
        # The zeros that torch 2.9 makes for an unused parameter require a gradient themselves.
        torch.cat([g.detach().to_dense().reshape(-1) for g in gradients], out=self.gradients)

    def bind_fisher(
        self, distribution: Distribution, inputs: Tensor, rows: Tensor
    ) -> Callable[[Tensor], None]:
        """F v = J^T H J v, for the outputs' Jacobian J and the KL's Hessian H.

        The backward pass J^T u is linear in u, so its own backward pass gives J v.
        """
        outputs, _ = self._eager_vjp(inputs[rows], distribution.heads)
        point = {head: output.detach() for head, output in outputs.items()}
        zeros = {head: torch.zeros_like(output) for head, output in point.items()}
        live = [head for head, output in outputs.items() if output.requires_grad]
        probes = [torch.zeros_like(point[head]).requires_grad_() for head in live]
        pull_back = partial(
            torch.autograd.grad,
            [outputs[head] for head in live],
            list(self._trainable.values()),
            retain_graph=True,
        )
        with torch.enable_grad():
            pulled = pull_back(probes, create_graph=True, allow_unused=True)
        used = {n: g for n, g in zip(self._trainable, pulled, strict=True) if g is not None}

        def multiply(vector: Tensor) -> None:
            pieces = self.by_name(vector)
            try:
                found = torch.autograd.grad(
                    list(used.values()), probes, [pieces[name] for name in used], retain_graph=True
                )
            except (RuntimeError, NotImplementedError) as error:
                raise FastRLError(
                    f"the natural gradient differentiates the actor's backward pass, which"
                    f" failed: {error}"
                ) from error
            changes = distribution.fisher_product(
                point, zeros | dict(zip(live, found, strict=True))
            )
            self._set_gradients(
                pull_back([changes[head] / len(rows) for head in live], materialize_grads=True)
            )

        return multiply

    def follow_module(self) -> None:
        current = dict(self.module.named_parameters())
        for name, piece in self.by_name(self.parameters).items():
            if name not in current or current[name].data_ptr() != piece.data_ptr():
                raise FastRLError(
                    f"the parameter {name} no longer lies in the agent's buffer, so training would"
                    " not reach it: its module was moved, cast or given to another agent"
                )
        for name, parameter in current.items():
            if parameter.requires_grad != (name in self._trainable):
                change = "became trainable" if parameter.requires_grad else "was frozen"
                raise FastRLError(
                    f"the parameter {name} {change} after the agent was made, but the optimiser's"
                    " parameters are fixed. Make a new agent from the modules as they are now, and"
                    " give it this one's weights with load_state_dict(agent.state_dict())"
                )

    def _run(
        self, rows: Tensor, inputs: Tensor, heads: Collection[str], *, in_order: bool
    ) -> dict[str, Tensor]:
        input_spec = self.input_spec
        outputs: dict[str, Tensor] = self.module(
            inputs, heads, input_spec.rnn_state(rows, in_order=in_order)
        )
        if width(input_spec.mask) and "policy" in outputs:
            outputs["policy"] = masked(outputs["policy"], rows[:, input_spec.mask])
        return outputs
