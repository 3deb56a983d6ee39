"""The built-in MLP on a GPU's fused kernels: its forward pass, its policy, and PPO's update.

The kernels take a population of agents. This network is a population of one, so every tensor gets
a leading axis of that length. What the kernels do not cover, such as a user's loss, runs on torch's
layers over the same parameters.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrl._distributed.base import Communicator
from fastrl._models.distributions import Tensors
from fastrl._models.inputs import InputSpec
from fastrl._models.losses.ppo import PpoLoss
from fastrl._models.modules.actor_critic import ActorCritic
from fastrl._models.networks.base import Network, UpdatePlan
from fastrl._models.networks.graphed import GraphedNetwork
from fastrl._models.networks.native import layer_tree, row_layout
from fastrl._models.optim import Adam
from fastrl.ops._device import Gpu
from fastrl.ops._graph import GraphRecorder
from fastrl.ops._library import dense

_TABLES = ("observations", "actions", "log_probs", "advantages", "returns", "values")
WORKSPACE_DTYPES = (torch.int64, torch.float64, torch.float32, torch.float32, torch.float32)
_COEFFICIENTS = 5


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

    def _like(self, module: ActorCritic, input_spec: InputSpec) -> Network:
        return FusedNetwork(module, self.head_sizes, input_spec, self._graphs, self._gpu)

    def require_connected(self) -> None:
        """No caller has the module, so nobody can have moved it."""

    def keys(self, key: int) -> Tensor:
        """A generator's key as the kernels take it: for each member, an int64 of the same bits."""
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
        objective, batch, batch_size, epochs = plan
        if not isinstance(objective, PpoLoss) or objective.reference or objective.custom_loss:
            return None
        gpu, comm = self._gpu, optimizer.comm
        most_rows = comm.largest(len(batch.indices))
        cut = (len(batch.indices), most_rows, min(batch_size or most_rows, most_rows))
        shapes = gpu.module.workspace_shapes(self.compiled, cut, len(objective.stat_names))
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
            self._tables(objective, plan),
            objective.normalize_advantage,
            batch.indices,
            cut,
            self.keys(shuffle_key),
            optimizer.tensors,
            optimizer.numbers,
            workspace,
            epochs,
            first_shuffle,
            exchanges,
            gpu.stream(),
        )
        is_shuffled = cut[2] < most_rows
        return epochs_begun if is_shuffled else 0

    def _tables(self, objective: PpoLoss, plan: UpdatePlan) -> list[Tensor | None]:
        """`PpoTables` of csrc/ops/ppo_update. None leaves a term out of the loss."""
        o, buffer = objective, plan.batch.buffer
        names = ("observations", *o.fields)
        tables = [buffer[name].flatten(0, 1)[None] if name in names else None for name in _TABLES]
        bounds = [o.bounds.centre, o.bounds.scale] if o.bounds else [None, None]
        coefficients = (o.clip_range, o.clip_range_vf or 0, o.vf_coef, o.ent_coef, o.bounds_coef)
        self._gpu.upload(self._coefficients, coefficients)
        return [*tables, *bounds, self._coefficients[None]]


def _add_advantage_sums(gpu: Gpu, comm: Communicator, sums: Tensor) -> None:
    """`sums` is [minibatches, parts, 4]. The first part gets the total over parts and ranks.

    A rank on a CPU sends the same message, so the two kinds can train together.
    """
    totals = gpu.read(sums).sum(1)
    comm.sum(totals)
    sums.zero_()
    sums[:, 0] = torch.from_numpy(totals)
