"""The compiled MLP as a Network."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

from torch import Tensor, nn

from fastrl._buffers.rollout import CPU, RolloutBuffer
from fastrl._envs.spaces.step_codec import width
from fastrl._models.distributions import Distribution, Tensors
from fastrl._models.inputs import View
from fastrl._models.losses.ppo import Objective
from fastrl._models.modules.actor_critic import ActorCritic, Mlp
from fastrl._models.networks.base import Network, Pullback, Tape
from fastrl._models.optim import Accumulate
from fastrl._utils.extension import core
from fastrl._utils.resources import require_memory
from fastrl.ops._library import dense


def layer_tree(module: ActorCritic) -> tuple[list[tuple[int, int, str]], dict[str, int]]:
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
        source = core.NOTHING if module.log_std.requires_grad else core.CONSTANT
        layers.append((source, len(module.log_std), "none"))
    features = core.INPUT if module.encoder is None else chain(module.encoder, core.INPUT)
    for head, part in (("policy", module.actor), ("value", module.critic)):
        if part is not None:
            heads[head] = chain(part, features)
    for head, part in module.side_heads().items():
        heads[head] = chain(part, layers[heads["policy"]][0])
    return layers, heads


def row_layout(view: View, heads: Collection[str]) -> tuple[int, int, int]:
    """The size of an input row, and the start and the size of its action mask."""
    return view.row_size, view.mask.start, width(view.mask) if "policy" in heads else 0


class NativeNetwork(Network):
    def __init__(
        self,
        module: ActorCritic,
        head_sizes: Mapping[str, int],
        view: View,
        threads: int,
    ) -> None:
        super().__init__(module, head_sizes, view, CPU)
        self._threads, self._fisher_rows = threads, 0
        self._bound: tuple[Objective, RolloutBuffer, Tensor, core.MlpPpoLoss | None] | None = None
        """The latest. With small rollouts, binding anew would take longer than the step."""
        self._fisher: core.MlpFisher | None = None
        log_std, (shift, scale, limit) = module.log_std, view.scaler or (None, None, None)
        self._mlp = core.Mlp(
            view.size,
            *layer_tree(module),
            self.parameters,
            self.gradients,
            None if log_std is None or log_std.requires_grad else log_std.detach(),
            shift,
            scale,
            limit,
            row_layout(view, head_sizes),
            threads,
        )

    def _like(self, module: ActorCritic, view: View) -> Network:
        return NativeNetwork(module, self.head_sizes, view, self._threads)

    def bind_forward(self, inputs: Tensor, outputs: Tensors) -> Callable[[], None]:
        return self.compiled_forward(inputs, outputs).run

    def bind_forward_on(
        self, inputs: Tensor, outputs: Tensors, order: Tensor
    ) -> Callable[[int, int], None]:
        return partial(self.compiled_forward(inputs, outputs).run_on, order)

    def bind_tape(self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors) -> Tape:
        size = len(inputs) * self._mlp.tape_bytes_per_row()
        require_memory(size, f"the activations of {len(inputs):,} rows (batch_size)")
        return core.MlpTape(self._mlp, inputs, outputs, output_gradients)

    def bind_slopes(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors, input_gradients: Tensor
    ) -> Callable[[], None]:
        return core.MlpSlopes(self._mlp, inputs, outputs, output_gradients, input_gradients).run

    def bind_fisher(
        self, distribution: Distribution, inputs: Tensor, rows: Tensor
    ) -> Callable[[Tensor], None]:
        if len(rows) > self._fisher_rows:
            what = f"Fisher products on {len(rows):,} rows (sub_sampling_factor)"
            require_memory(len(rows) * self._mlp.tape_bytes_per_row(), what)
            self._fisher_rows = len(rows)
        self._fisher = self._fisher or core.MlpFisher(self._mlp, distribution.segments)
        self._fisher.linearize(inputs, rows)
        return self._fisher.multiply

    def compiled_forward(self, inputs: Tensor, outputs: Tensors) -> core.MlpForward:
        return core.MlpForward(self._mlp, inputs, outputs)

    def linearize(
        self, inputs: Tensor, heads: Collection[str], *, to_inputs: bool = False
    ) -> tuple[Tensors, Pullback]:
        def backward(output_gradients: Tensors) -> Tensor | None:
            input_gradients = inputs.new_empty((len(inputs), self.view.size)) if to_inputs else None
            tables = {head: dense(g) for head, g in output_gradients.items()}
            self._mlp.backward(inputs, tables, input_gradients)
            return input_gradients

        return self.forward(inputs, heads), backward

    def bind_objective(
        self,
        objective: Objective,
        rollout: RolloutBuffer,
        order: Tensor,
        *,
        differentiate: bool = True,
    ) -> Accumulate:
        bound = self._bound
        if not (bound and bound[1] is rollout and bound[2] is order and bound[0] == objective):
            inputs = rollout["observations"].flatten(0, 1)
            tables = {name: rollout[name].flatten(0, 1) for name in objective.fields}
            fused = objective.compiled(
                tables, lambda batch: core.MlpPpoLoss(self._mlp, inputs, batch, order)
            )
            bound = self._bound = (objective, rollout, order, fused)
        if (fused := bound[3]) is None:
            return super().bind_objective(objective, rollout, order, differentiate=differentiate)
        return fused.differentiate if differentiate else fused.measure
