"""What algorithms may ask of a network."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from fastrl._buffers.rollout import Batch, RolloutBuffer
from fastrl._models.distributions import Distribution, Tensors
from fastrl._models.inputs import InputSpec
from fastrl._models.losses.base import Loss
from fastrl._models.modules.actor_critic import ActorCritic
from fastrl._models.optim import Adam, ComputeGradients
from fastrl._utils.errors import FastRLError
from fastrl.ops._adam import Stats

Backward = Callable[[Tensors], Tensor | None]
ModuleT = TypeVar("ModuleT", bound=nn.Module)


class SavedForward(Protocol):
    """A forward pass that is kept for the backward pass."""

    @property
    def forward(self) -> Callable[[], None]: ...

    @property
    def backward(self) -> Callable[[], None]: ...


class UpdatePlan(NamedTuple):
    """Epochs of minibatch steps on an loss. The optimiser has the stop rule and the rates."""

    loss: Loss
    batch: Batch
    batch_size: int | None
    """None takes the whole batch."""
    epochs: int


def copied(module: ModuleT, name: str) -> ModuleT:
    try:
        return copy.deepcopy(module)
    except Exception as error:
        raise FastRLError(f"these settings need a copy of {name}, which failed: {error}") from error


class Network(ABC):
    """A module whose trainable parameters are views of one flat buffer, with a flat gradient.

    Inputs are a policy's rows, raw, on the CPU or on the network's device. Masked logits come out
    as minus infinity. A recurrent network takes each row from its own stored memory, except for
    gradients and wherever rows are given in an order: there it follows their links.
    """

    def __init__(
        self,
        module: ActorCritic,
        head_sizes: Mapping[str, int],
        input_spec: InputSpec,
        device: torch.device,
    ) -> None:
        self.module = module.to(device).eval()
        self.head_sizes = dict(head_sizes)
        self.has_training_mode = True
        """Otherwise even gradients are taken in evaluation mode, without dropout's noise."""
        self.input_spec = input_spec
        self._trainable = {n: p for n, p in module.named_parameters() if p.requires_grad}
        if not self._trainable:
            raise FastRLError("the network has no trainable parameters")
        self.parameters = torch.cat([p.detach().reshape(-1) for p in self._trainable.values()])
        self.gradients = torch.zeros_like(self.parameters)
        for name, piece in self.by_name(self.parameters).items():
            self._trainable[name].data = piece

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a buffer that is laid out as `parameters` is."""
        pieces = flat.split([parameter.numel() for parameter in self._trainable.values()])
        return {
            name: piece.view(parameter.shape)
            for (name, parameter), piece in zip(self._trainable.items(), pieces, strict=True)
        }

    def named_tensors(self) -> dict[str, Tensor]:
        """The module's live weights and buffers. A user's module may replace a buffer at any time."""
        return self.module.state_dict()

    def require_connected(self) -> None:  # noqa: B027
        """Refuses to train a module whose parameters have left the flat buffer."""

    def copy(self, input_spec: InputSpec | None = None) -> "Network":
        """One with weights of its own."""
        return self._like(copied(self.module, "the network"), input_spec or self.input_spec)

    def sequence_mask(self, inputs: Tensor) -> Tensor | None:
        """Which rows go on from the one before them, if that matters to it."""
        is_recurrent = any(name in self.head_sizes for name in self.input_spec.hidden_states)
        return self.input_spec.sequence_mask(inputs) if is_recurrent else None

    @abstractmethod
    def _like(self, module: ActorCritic, input_spec: InputSpec) -> "Network": ...

    def forward(self, inputs: Tensor, heads: Collection[str]) -> dict[str, Tensor]:
        outputs = {
            head: inputs.new_empty((inputs.shape[0], self.head_sizes[head])) for head in heads
        }
        self.bind_forward(inputs, outputs)()
        return outputs

    def forward_in_order(self, inputs: Tensor, heads: Collection[str]) -> dict[str, Tensor]:
        return self.forward(inputs, heads)

    @abstractmethod
    def bind_forward(self, inputs: Tensor, outputs: Tensors) -> Callable[[], None]:
        """A function that evaluates what `inputs` then holds into `outputs`."""

    @abstractmethod
    def bind_forward_on(
        self, inputs: Tensor, outputs: Tensors, order: Tensor
    ) -> Callable[[int, int], None]:
        """The same for the rows order[start:stop] alone."""

    @abstractmethod
    def bind_saved_forward(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors
    ) -> SavedForward:
        """Its backward pass sets `gradients`."""

    @abstractmethod
    def bind_input_gradients(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors, input_gradients: Tensor
    ) -> Callable[[], None]:
        """A function that sets `outputs`, and the gradients of the last inputs as scaled."""

    @abstractmethod
    def bind_fisher(
        self, distribution: Distribution, inputs: Tensor, rows: Tensor
    ) -> Callable[[Tensor], None]:
        """A function that sets `gradients` to the policy's Fisher matrix times a vector.

        The matrix is a mean over those rows. Its products share one forward pass, so they hold
        until the parameters change, or until this is called again.
        """

    @abstractmethod
    def vjp(
        self, inputs: Tensor, heads: Collection[str], *, to_inputs: bool = False
    ) -> tuple[Tensors, Backward]:
        """The outputs, and the backward pass: it takes their gradients and sets `gradients`.

        With `to_inputs`, it also returns the gradient of the inputs as scaled.
        """

    def bind_loss(
        self,
        loss: Loss,
        rollout: RolloutBuffer,
        order: Tensor,
        *,
        differentiate: bool = True,
    ) -> ComputeGradients:
        """accumulate(start, stop) sets `gradients` to the loss's on rows order[start:stop].

        It returns the values of the loss's `stat_names`. Without `differentiate`, that is all.
        """

        def compute_gradients(start: int, stop: int) -> Stats:
            batch = rollout.gather(order[start:stop], ("observations", *loss.fields))
            inputs = batch.pop("observations")
            if not differentiate:
                return loss.measure(self.forward_in_order(inputs, loss.heads), batch)
            outputs, backward = self.vjp(inputs, loss.heads)
            gradients, stats = loss.gradients(outputs, batch)
            backward(gradients)
            return stats

        return compute_gradients

    def run_fused_update(
        self, plan: UpdatePlan, optimizer: Adam, shuffle_key: int, first_shuffle: int
    ) -> int | None:
        """Runs the whole update in compiled code, and returns how many shuffles that took.

        It returns None if it cannot. The caller then loops over the minibatches itself.
        """
        return None
