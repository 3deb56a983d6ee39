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
    """A forward pass that saves its activations for the backward pass."""

    @property
    def forward(self) -> Callable[[], None]: ...

    @property
    def backward(self) -> Callable[[], None]: ...


class UpdatePlan(NamedTuple):
    """Epochs of minibatch steps on a loss. The optimiser's `StepRule` says how each is taken."""

    loss: Loss
    batch: Batch
    batch_size: int | None
    """None takes the whole batch."""
    epochs: int
    between_epochs: Callable[[], None] | None = None
    """It may rewrite the batch's targets."""


def copied(module: ModuleT, name: str) -> ModuleT:
    try:
        return copy.deepcopy(module)
    except Exception as error:
        raise FastRLError(f"these settings need a copy of {name}, which failed: {error}") from error


class Network(ABC):
    """A module whose trainable parameters are views of one flat tensor, with a flat gradient.

    Its inputs are unnormalised input vectors, as [samples, size], on the CPU or on the network's
    device. Masked logits come out as minus infinity. The `bind_` methods take their tensors once,
    and return a function that works on whatever those tensors hold when it is called.

    A recurrent network normally starts each sample from the hidden state stored in it. It runs over
    whole sequences when it computes gradients, and wherever samples are given in an order.
    """

    def __init__(
        self,
        module: ActorCritic,
        head_sizes: Mapping[str, int],
        input_spec: InputSpec,
        device: torch.device,
        memory_of: "Network | None" = None,
    ) -> None:
        """`memory_of` is a network of the same module, whose flat tensors this one then shares."""
        self.module = module.to(device).eval()
        self.head_sizes = dict(head_sizes)
        self.has_training_mode = True
        """If this is false, even gradients are computed in evaluation mode, without dropout."""
        self.input_spec = input_spec
        self._trainable = {n: p for n, p in module.named_parameters() if p.requires_grad}
        if not self._trainable:
            raise FastRLError("the network has no trainable parameters")
        self.parameters: Tensor
        self.gradients: Tensor
        if memory_of is not None:
            self.parameters, self.gradients = memory_of.parameters, memory_of.gradients
            return
        self.parameters = torch.cat([p.detach().reshape(-1) for p in self._trainable.values()])
        self.gradients = torch.zeros_like(self.parameters)
        for name, piece in self.by_name(self.parameters).items():
            self._trainable[name].data = piece

    @property
    def is_compiled(self) -> bool:
        """Whether the CPU's compiled collector may run this network now."""
        return False

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Splits a tensor that is laid out like `parameters` into named views."""
        pieces = flat.split([parameter.numel() for parameter in self._trainable.values()])
        return {
            name: piece.view(parameter.shape)
            for (name, parameter), piece in zip(self._trainable.items(), pieces, strict=True)
        }

    def named_tensors(self) -> dict[str, Tensor]:
        """The module's live weights and buffers. A user's module may replace its buffers."""
        return self.module.state_dict()

    def follow_module(self) -> None:  # noqa: B027
        """Call this after the user's code has run, since that may have changed the user's modules.

        It raises if training can no longer do what they ask.
        """

    def copy(self, input_spec: InputSpec | None = None) -> "Network":
        """Returns a network like this one, with its own copy of the weights."""
        return self._of_same_kind(copied(self.module, "the network"), input_spec or self.input_spec)

    def sequence_mask(self, inputs: Tensor) -> Tensor | None:
        """Says which samples continue the one before them. It is None unless this is recurrent."""
        is_recurrent = any(name in self.head_sizes for name in self.input_spec.hidden_states)
        return self.input_spec.sequence_mask(inputs) if is_recurrent else None

    @abstractmethod
    def _of_same_kind(self, module: ActorCritic, input_spec: InputSpec) -> "Network": ...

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
        """Returns a function that runs the network on `inputs`, and writes to `outputs`."""

    @abstractmethod
    def bind_forward_on(
        self, inputs: Tensor, outputs: Tensors, order: Tensor
    ) -> Callable[[int, int], None]:
        """Like `bind_forward`, but its function takes (start, stop), and runs order[start:stop]."""

    @abstractmethod
    def bind_saved_forward(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors
    ) -> SavedForward:
        """The result's `forward` writes `outputs`, and its `backward` sets `gradients`."""

    @abstractmethod
    def bind_input_gradients(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors, input_gradients: Tensor
    ) -> Callable[[], None]:
        """Returns a function that writes `outputs`, and the gradients of the last inputs.

        Those are with respect to the normalised inputs. The parameters' gradients do not change.
        """

    @abstractmethod
    def bind_fisher(
        self, distribution: Distribution, inputs: Tensor, rows: Tensor
    ) -> Callable[[Tensor], None]:
        """Returns a function that sets `gradients` to the policy's Fisher matrix times a vector.

        The matrix is a mean over the samples at `rows`. Its products share one forward pass, so
        they are valid until the parameters change, or until this method is called again.
        """

    @abstractmethod
    def vjp(
        self, inputs: Tensor, heads: Collection[str], *, to_inputs: bool = False
    ) -> tuple[Tensors, Backward]:
        """Returns the outputs, and a function that takes their gradients and sets `gradients`.

        With `to_inputs`, that function also returns the gradient of the normalised inputs.
        """

    def bind_loss(
        self,
        loss: Loss,
        rollout: RolloutBuffer,
        order: Tensor,
        *,
        differentiate: bool = True,
    ) -> ComputeGradients:
        """Returns a function of (start, stop) that sets `gradients` for the samples
        order[start:stop].

        That function returns the values of the loss's `stat_names`. Without `differentiate`, it
        does nothing else.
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
