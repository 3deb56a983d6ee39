"""A user's torch modules on the native network, for as long as that computes what they do.

The modules keep their parameters, so they train in place. The user may change them at any time, by
adding a hook or setting an attribute. All of the agent's networks then move to torch's layers.
"""

import pickle
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from fastrl._buffers.rollout import CPU, RolloutBuffer
from fastrl._models.distributions import Distribution, Tensors
from fastrl._models.inputs import InputSpec
from fastrl._models.losses.base import Loss
from fastrl._models.modules.actor_critic import ActorCritic
from fastrl._models.networks.base import Backward, Network, SavedForward
from fastrl._models.networks.layer_graph import HEADS, LayerGraph
from fastrl._models.networks.native import NativeNetwork
from fastrl._models.networks.torch_network import TorchNetwork
from fastrl._models.networks.tracing import NotLowerable, trace
from fastrl._models.optim import ComputeGradients
from fastrl._utils.errors import FastRLError, log

Result = TypeVar("Result")
_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_CHECKED_SAMPLES = 19
# A ReLU's input that rounds to the other side of zero changes the gradient by a whole sample's.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 3e-2


class Lowering:
    """Says whether an agent's own modules run natively. Its networks all share one."""

    def __init__(self, *, is_required: bool) -> None:
        self._is_required = is_required
        self.refusal: str | None = None
        """What keeps the modules on torch."""

    def give_up(self, reason: str) -> None:
        if self._is_required:
            raise FastRLError(f"net_backend native cannot be used: {reason}")
        self.refusal = reason


def _has_global_hooks() -> bool:
    return any(getattr(torch_modules, f"_global_{kind}") for kind in _HOOKS)


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def _has_own_forward(part: nn.Module) -> bool:
    owner = getattr(part.forward, "__module__", None) or ""
    return not owner.startswith(("torch.nn.", "fastrl."))


def _require_plain_modules(module: nn.Module) -> None:
    """Refuses what a trace cannot see, or had better not run."""
    if _has_global_hooks():
        raise NotLowerable("there are hooks on all modules")
    for name, part in module.named_modules():
        subject = f"{name} ({type(part).__name__})"
        if any(getattr(part, f"_{kind}") for kind in _HOOKS):
            raise NotLowerable(f"{subject} has a hook")
        if isinstance(part, torch.jit.ScriptModule) or (
            part._compiled_call_impl or hasattr(part, "_orig_mod")
        ):
            raise NotLowerable(f"{subject} is compiled by torch")
        if any(isinstance(value, _GENERATORS) for value in vars(part).values()):
            raise NotLowerable(f"{subject} has a random generator")
        base = next(filter(_is_torchs, type(part).__mro__))
        if base not in _CONTAINERS and _has_own_forward(part):
            raise NotLowerable(f"{subject} overrides the forward of {base.__name__}")
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks or type(parameter) is not nn.Parameter:
            raise NotLowerable(f"the parameter {name} has a hook, or a type of its own")


class _Attributes:
    """A shallow copy of all that some modules hold, which is quick to compare with them."""

    def __init__(self, module: nn.Module) -> None:
        self._parameters = list(module.parameters())
        self._of_parameters = self._describe_parameters()
        self._copies = [(vars(part), self._copied(vars(part))) for part in module.modules()]

    @staticmethod
    def _copied(attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value.copy() if isinstance(value, dict | list | set) else value
            for name, value in attributes.items()
        }

    def _describe_parameters(self) -> list[tuple[int, bool]]:
        return [(p.data_ptr(), bool(p._backward_hooks)) for p in self._parameters]

    def have_changed(self) -> bool:
        if _has_global_hooks() or self._describe_parameters() != self._of_parameters:
            return True
        for attributes, copied in self._copies:
            copied["training"] = attributes["training"]
            try:
                if attributes != copied:
                    return True
            except (RuntimeError, ValueError):  # Another tensor or array has taken one's place.
                return True
        return False


def _global_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def _checked_trace(module: ActorCritic, outputs: list[str], input_spec: InputSpec) -> LayerGraph:
    _require_plain_modules(module)
    before, random_state = _Attributes(module.eval()), _global_random_state()
    try:
        in_training = trace(module.train(), outputs, input_spec, samples=11)
    finally:
        module.eval()
    if _global_random_state() != random_state:
        raise NotLowerable("a module draws random numbers")
    if trace(module, outputs, input_spec, samples=13) != in_training:
        raise NotLowerable("a module computes something else in training, or from call to call")
    if before.have_changed():
        raise NotLowerable("a module changes its own attributes in forward")
    return in_training


def _differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    error, size = (float(x.detach().double().norm()) for x in (found - expected, expected))
    return not error <= tolerance * size + 1e-6


class _EitherSavedForward(NamedTuple):
    forward: Callable[[], None]
    backward: Callable[[], None]


class LoweredNetwork(NativeNetwork):
    """Each bound function runs natively or on torch, as its `Lowering` says when it is called."""

    def __init__(
        self,
        module: ActorCritic,
        head_sizes: Mapping[str, int],
        input_spec: InputSpec,
        threads: int,
        lowering: Lowering,
        graph: LayerGraph | None = None,
    ) -> None:
        """A copy passes its original's `graph`. Any other is traced, and checked on autograd."""
        is_copy = graph is not None
        graph = graph or _checked_trace(module, list(head_sizes), input_spec)
        super().__init__(module, head_sizes, input_spec, threads, graph)
        self._lowering, self._attributes = lowering, _Attributes(module)
        self._has_own_forward = any(map(_has_own_forward, module.modules()))
        self._frozen_addresses = self._find_frozen_addresses()
        self._torch = TorchNetwork(module, head_sizes, input_spec, CPU, memory_of=self)
        if not is_copy:
            self._check_against_autograd()

    def _of_same_kind(self, module: ActorCritic, input_spec: InputSpec) -> Network:
        if not self.is_compiled:
            return TorchNetwork(module, self.head_sizes, input_spec, CPU)
        return LoweredNetwork(
            module, self.head_sizes, input_spec, self._threads, self._lowering, self._graph
        )

    @property
    def is_compiled(self) -> bool:
        return self._lowering.refusal is None

    def _check_against_autograd(self) -> None:
        if torch.is_inference_mode_enabled():
            raise NotLowerable("autograd cannot check the native network in inference mode")
        rng, spec = np.random.default_rng(0), self.input_spec

        def noise(*shape: int) -> Tensor:
            return torch.from_numpy(rng.standard_normal(shape, np.float32))

        inputs = noise(_CHECKED_SAMPLES, spec.row_size)
        inputs[:, spec.mask] = 1
        if spec.continues_sequence is not None:
            inputs[::7, spec.continues_sequence] = 0
        heads = [head for head in self.head_sizes if head in HEADS]
        seeds = {head: noise(len(inputs), self.head_sizes[head]) for head in heads}
        weights = self.parameters.clone()
        # A layer whose weights start at zero would hide a mistake before it.
        self.parameters += 0.01 * noise(len(weights))
        try:
            # A module that works in place may change what the other heads read.
            for chosen in (heads, *([head] for head in heads if len(heads) > 1)):
                self._compare(inputs, {head: seeds[head] for head in chosen})
        except RuntimeError as error:
            raise NotLowerable(f"autograd could not check the native network: {error}") from None
        finally:
            self.parameters.copy_(weights)
            self.gradients.zero_()
            self.module.eval()

    def _compare(self, inputs: Tensor, seeds: Tensors) -> None:
        expected, backward = self._torch.vjp(inputs, seeds)
        backward(seeds)
        expected_gradients = self.gradients.clone()
        found, backward = super().vjp(inputs, seeds)
        backward(seeds)
        if any(_differs(found[head], expected[head], _OUTPUT_TOLERANCE) for head in seeds):
            raise NotLowerable("the native network's outputs differed from the modules' own")
        if _differs(self.gradients, expected_gradients, _GRADIENT_TOLERANCE):
            raise NotLowerable("the native network's gradient differed from autograd's")

    def _find_frozen_addresses(self) -> list[int]:
        return [p.data_ptr() for p in self.module.parameters() if not p.requires_grad]

    def follow_module(self) -> None:
        self._torch.follow_module()
        # Code of the user's may read anything, such as a global, so only a new trace can tell.
        if not self.is_compiled or not (self._has_own_forward or self._attributes.have_changed()):
            return
        try:
            graph = _checked_trace(self.module, list(self.head_sizes), self.input_spec)
            if graph != self._graph or self._find_frozen_addresses() != self._frozen_addresses:
                raise NotLowerable("a module has changed since the agent was made")
            self._attributes = _Attributes(self.module)
        except NotLowerable as error:
            self._lowering.give_up(str(error))
            log.warning("the networks run on torch from now on, which is slower, since %s", error)

    def named_tensors(self) -> dict[str, Tensor]:
        return self._torch.named_tensors()

    def forward(self, inputs: Tensor, heads: Collection[str]) -> dict[str, Tensor]:
        """`predict` comes here at any time, and running a module costs less than checking it."""
        return self._torch.forward(inputs, heads)

    def _either(
        self, native: Callable[..., Result], on_torch: Callable[..., Result]
    ) -> Callable[..., Result]:
        lowering = self._lowering

        def run(*arguments: Any, **named: Any) -> Result:
            if lowering.refusal is None:
                return native(*arguments, **named)
            self._torch.has_training_mode = self.has_training_mode
            return on_torch(*arguments, **named)

        return run

    def forward_in_order(self, inputs: Tensor, heads: Collection[str]) -> dict[str, Tensor]:
        return self._either(super().forward_in_order, self._torch.forward_in_order)(inputs, heads)

    def bind_forward(self, inputs: Tensor, outputs: Tensors) -> Callable[[], None]:
        given = (inputs, outputs)
        return self._either(super().bind_forward(*given), self._torch.bind_forward(*given))

    def bind_forward_on(
        self, inputs: Tensor, outputs: Tensors, order: Tensor
    ) -> Callable[[int, int], None]:
        given = (inputs, outputs, order)
        return self._either(super().bind_forward_on(*given), self._torch.bind_forward_on(*given))

    def bind_saved_forward(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors
    ) -> SavedForward:
        given = (inputs, outputs, output_gradients)
        native, on_torch = (
            super().bind_saved_forward(*given),
            self._torch.bind_saved_forward(*given),
        )
        return _EitherSavedForward(
            self._either(native.forward, on_torch.forward),
            self._either(native.backward, on_torch.backward),
        )

    def bind_input_gradients(
        self, inputs: Tensor, outputs: Tensors, output_gradients: Tensors, input_gradients: Tensor
    ) -> Callable[[], None]:
        given = (inputs, outputs, output_gradients, input_gradients)
        return self._either(
            super().bind_input_gradients(*given), self._torch.bind_input_gradients(*given)
        )

    def bind_fisher(
        self, distribution: Distribution, inputs: Tensor, rows: Tensor
    ) -> Callable[[Tensor], None]:
        bind = self._either(super().bind_fisher, self._torch.bind_fisher)
        return bind(distribution, inputs, rows)

    def vjp(
        self, inputs: Tensor, heads: Collection[str], *, to_inputs: bool = False
    ) -> tuple[Tensors, Backward]:
        return self._either(super().vjp, self._torch.vjp)(inputs, heads, to_inputs=to_inputs)

    def bind_loss(
        self, loss: Loss, rollout: RolloutBuffer, order: Tensor, *, differentiate: bool = True
    ) -> ComputeGradients:
        given = (loss, rollout, order)
        return self._either(
            super().bind_loss(*given, differentiate=differentiate),
            self._torch.bind_loss(*given, differentiate=differentiate),
        )
