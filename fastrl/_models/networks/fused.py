"""The built-in MLP on a GPU's fused kernels: its forward pass, its policy, and PPO's update.

The kernels take a population of agents. This network is a population of one, so every tensor gets
a leading axis of that length. What the kernels do not cover, such as a user's loss, runs on torch's
layers over the same parameters.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrl._distributed.base import Communicator
from fastrl._models.distributions import Tensors
from fastrl._models.inputs import InputSpec
from fastrl._models.losses.base import Loss
from fastrl._models.losses.ppo import ActionBounds, PpoLoss
from fastrl._models.losses.value import ValueLoss
from fastrl._models.modules.actor_critic import ActorCritic
from fastrl._models.modules.mlp import Mlp
from fastrl._models.networks.base import Network, UpdatePlan
from fastrl._models.networks.graphed import GraphedNetwork
from fastrl._models.networks.native import row_layout
from fastrl._models.optim import Adam
from fastrl._utils.extension import core
from fastrl.ops._device import Gpu
from fastrl.ops._graph import GraphRecorder
from fastrl.ops._library import dense

LOSS_FIELDS = ("observations", "actions", "log_probs", "advantages", "returns", "values")
WORKSPACE_DTYPES = (torch.int64, torch.float64, torch.float32, torch.float32, torch.float32)
_COEFFICIENTS = 5


def layer_tree(module: ActorCritic) -> tuple[list[tuple[int, int, str]], dict[str, int]]:
    """Returns each layer's (source, size, activation) in parameter order, and each head's layer."""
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
        source = core.NOTHING if module.log_std.requires_grad else core.CONSTANT
        layers.append((source, len(module.log_std), "none"))
    features = core.INPUT if module.encoder is None else chain(module.encoder, core.INPUT)
    for head, part in (("policy", module.actor), ("value", module.critic)):
        if part is not None:
            heads[head] = chain(part, features)
    for head, extra in module.extra_heads().items():
        assert isinstance(extra, Mlp)
        heads[head] = chain(extra, layers[heads["policy"]][0])
    return layers, heads


class _KernelTerms(NamedTuple):
    coefficients: tuple[float, ...]
    """`PpoCoefficients` of csrc/ops/ppo_update."""
    normalize_advantage: bool = False
    bounds: ActionBounds | None = None


def _kernel_terms(loss: Loss) -> _KernelTerms | None:
    """Describes a loss to the update's kernel, or returns None if the kernel lacks that loss."""
    if isinstance(loss, ValueLoss):
        return _KernelTerms((0, loss.clip_range or 0, loss.coefficient, 0, 0))
    if not isinstance(loss, PpoLoss) or not loss.has_policy_term:
        return None
    if loss.reference or loss.custom_loss:
        return None
    clip_ranges = (loss.clip_range, loss.clip_range_vf or 0)
    coefficients = (*clip_ranges, loss.vf_coef, loss.ent_coef, loss.bounds_coef)
    return _KernelTerms(coefficients, loss.normalize_advantage, loss.bounds)


class FusedNetwork(GraphedNetwork):
    def __init__(
        self,
        module: ActorCritic,
        head_sizes: Mapping[str, int],
        input_spec: InputSpec,
        graphs: GraphRecorder,
        gpu: Gpu,
    ) -> None:
        super().__init__(module, head_sizes, input_spec, graphs)
        self._gpu, log_std = gpu, module.log_std
        constants = None if log_std is None or log_std.requires_grad else log_std.detach()
        tensors = (self.parameters, constants, *(input_spec.scaler or (None, None, None)))
        self.compiled = gpu.module.FusedMlp(
            input_spec.size,
            *layer_tree(module),
            *(None if tensor is None else tensor[None] for tensor in tensors),
            row_layout(input_spec, head_sizes),
        )
        self._coefficients = self.parameters.new_zeros(_COEFFICIENTS, dtype=torch.float64)
        self._keys: dict[int, Tensor] = {}

    def _of_same_kind(self, module: ActorCritic, input_spec: InputSpec) -> Network:
        return FusedNetwork(module, self.head_sizes, input_spec, self._graphs, self._gpu)

    def follow_module(self) -> None:
        """The user never has this module, so nothing can have moved its parameters."""

    def keys(self, key: int) -> Tensor:
        """Returns a generator's key as the kernels take it: an int64 with the same bits, as [1]."""
        if key not in self._keys:
            self._keys[key] = self.parameters.new_empty(1, dtype=torch.int64)
            self._keys[key].fill_(key - 2**64 if key >= 2**63 else key)
        return self._keys[key]

    def forward(self, inputs: Tensor, heads: Collection[str]) -> dict[str, Tensor]:
        rows = dense(inputs.to(self._gpu.device))
        outputs = {head: rows.new_empty((len(rows), self.head_sizes[head])) for head in heads}
        self._bind_kernel(rows, outputs)()
        return {head: output.to(inputs.device) for head, output in outputs.items()}

    def bind_forward(self, inputs: Tensor, outputs: Tensors) -> Callable[[], None]:
        tensors = (inputs, *outputs.values())
        if all(t.device == self._gpu.device and t.is_contiguous() for t in tensors):
            return self._bind_kernel(inputs, outputs)

        def run() -> None:
            for head, output in self.forward(inputs, outputs).items():
                outputs[head].copy_(output)

        return run

    def _bind_kernel(self, inputs: Tensor, outputs: Tensors) -> Callable[[], None]:
        rows, heads = inputs[None], {head: output[None] for head, output in outputs.items()}
        return lambda: self.compiled.forward(rows, heads, self._gpu.stream())

    def act(
        self, observations: Tensor, noise: tuple[int, int, int], actions: Tensor, log_probs: Tensor
    ) -> None:
        """Samples in one launch. `noise` has the key, the first environment and the step."""
        key, first_env, step = noise
        drawn = (actions[None], log_probs[None])
        stream = self._gpu.stream()
        self.compiled.act(observations[None], self.keys(key), first_env, step, *drawn, stream)

    def run_fused_update(
        self, plan: UpdatePlan, optimizer: Adam, shuffle_key: int, first_shuffle: int
    ) -> int | None:
        loss, batch, batch_size, epochs, _ = plan
        terms = _kernel_terms(loss)
        if terms is None:
            return None
        gpu, comm = self._gpu, optimizer.comm
        most_rows = comm.largest(len(batch.indices))
        sizes = (len(batch.indices), most_rows, min(batch_size or most_rows, most_rows))
        shapes = gpu.module.workspace_shapes(self.compiled, sizes, len(loss.stat_names))
        workspace = [
            self.parameters.new_empty(shape, dtype=dtype)
            for shape, dtype in zip(shapes, WORKSPACE_DTYPES, strict=True)
        ]
        exchanges: tuple[Any, ...] = (None, None, None)
        if comm.size > 1:
            _, advantage_sums, _, _, gradient_sums = workspace
            exchanges = (
                partial(_add_advantage_sums, gpu, comm, advantage_sums[0]),
                partial(comm.sum_gradient, gradient_sums[0]),
                optimizer.must_leave,
            )
        epochs_begun: int = gpu.module.run_update(
            self.compiled,
            self._loss_tensors(plan, terms),
            terms.normalize_advantage,
            batch.indices,
            sizes,
            self.keys(shuffle_key),
            optimizer.tensors,
            optimizer.numbers,
            workspace,
            epochs,
            first_shuffle,
            exchanges,
            gpu.stream(),
        )
        is_shuffled = sizes[2] < most_rows
        return epochs_begun if is_shuffled else 0

    def _loss_tensors(self, plan: UpdatePlan, terms: _KernelTerms) -> list[Tensor | None]:
        """`PpoTables` of csrc/ops/ppo_update. None leaves a term out of the loss."""
        buffer, names = plan.batch.buffer, ("observations", *plan.loss.fields)
        fields = [
            buffer[name].flatten(0, 1)[None] if name in names else None for name in LOSS_FIELDS
        ]
        bounds = [terms.bounds.centre, terms.bounds.scale] if terms.bounds else [None, None]
        self._gpu.upload(self._coefficients, terms.coefficients)
        return [*fields, *bounds, self._coefficients[None]]


def _add_advantage_sums(gpu: Gpu, comm: Communicator, sums: Tensor) -> None:
    """`sums` is [minibatches, parts, 4]. The first part gets the total over parts and ranks.

    A rank on a CPU sends the same message, so the two kinds can train together.
    """
    totals = gpu.read(sums).sum(1)
    comm.sum(totals)
    sums.zero_()
    sums[:, 0] = torch.from_numpy(totals)
