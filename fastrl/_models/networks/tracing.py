"""Lowers a torch module to the native network's layers, by running it on labels.

The module's `forward` runs under a mode that sees every call into torch. Its tensors hold no
numbers. Each entry is a label that says which sample it belongs to, and which output of which layer
it is. A call that only moves entries, such as `view` or `cat`, simply runs on the labels. A call
that computes adds a layer and returns that layer's labels, and one that works in place writes them,
so views see the change as they would in torch. Any other call ends the trace.

torch.fx would be the usual tracer. It does not see `no_grad` blocks, `+=` on a tensor that has
another name, or branches on a module's own tensors, and each would give a wrong network.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastrl._envs.spaces import Array
from fastrl._envs.spaces.step_codec import width
from fastrl._models.inputs import InputSpec, RnnState
from fastrl._models.modules.sde import SDE_FEATURES, sde_log_std
from fastrl._models.networks.layer_graph import HEADS, INPUTS, Layer, LayerGraph, Term

# label = sample * _SAMPLE + (source - _STORED_STATE) * _SOURCE + feature
_SOURCE, _SAMPLE = 1 << 30, 1 << 50
_STORED_STATE = INPUTS - 1
"""The source of the hidden states in an input vector. Their features are its columns."""
_MOST_LAYERS = 4096


class NotLowerable(Exception):
    """Its message says why a module must stay on torch."""


class _BatchSize(int):
    """The number of samples. A module may reshape with it, but must not depend on its value."""

    tracer: "_Tracer"

    def _refuse(self, *others: Any) -> Any:
        self.tracer.refuse("depends on the number of samples")

    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = __float__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
    __hash__ = int.__hash__


def _by_function(names: str) -> dict[Any, str]:
    """Maps torch's functions and methods of those names, also in place, to the plain name."""
    found = {}
    for name in names.split():
        spellings = (name, f"{name}_", f"__{name}__", f"__i{name}__")
        for owner in (torch, nn.functional, Tensor):
            for member in filter(None, (getattr(owner, each, None) for each in spellings)):
                is_attribute = hasattr(member, "__set__")
                found[member.__get__ if is_attribute else member] = name
    return found


_QUESTIONS = _by_function("shape size dim ndim dtype device is_floating_point")
_MOVES = _by_function(
    "view reshape flatten unflatten squeeze unsqueeze transpose permute contiguous clone getitem"
    " cat concat concatenate hstack stack split chunk unbind"
)
_COMPUTATIONS = _by_function(
    "linear layer_norm lstm_cell gru_cell expand dropout float to add sub mul div truediv neg mean"
    " tanh sigmoid relu leaky_relu elu gelu silu hardtanh"
) | {Tensor.__rmul__: "mul", sde_log_std: "sde_log_std"}
_DATA_READS = _by_function("bool item tolist int index array numpy")


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors_in(part)


def _runs(labels: Array, scale: float = 1.0) -> list[Term]:
    """Splits one sample's labels into ranges of consecutive outputs."""
    starts = [0, *(np.flatnonzero(np.diff(labels) != 1) + 1).tolist()]
    terms = []
    for start, stop in zip(starts, [*starts[1:], len(labels)], strict=True):
        source, first = divmod(int(labels[start]), _SOURCE)
        terms.append(Term(source + _STORED_STATE, first, start, stop - start, scale))
    return terms


class _Tracer(TorchFunctionMode):
    """A method `_on_NAME` handles the computation of that name, and has torch's signature."""

    def __init__(self, module: nn.Module, inputs: int, samples: int) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        self.refusal: str | None = None
        self.traced: dict[int, Tensor] = {}
        """Every tensor of labels, by its `id`."""
        self._module, self._inputs, self._samples = module, inputs, samples
        self._batch_size = _BatchSize(samples)
        self._batch_size.tracer = self
        self._names = {id(p): name for name, p in module.named_parameters()}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", str(func))
        if func in _QUESTIONS:
            return self._answer(_QUESTIONS[func], func(*args, **kwargs), *args, **kwargs)
        if (
            name == "_set_grad_enabled"
            or not torch.is_grad_enabled()
            or torch.is_autocast_enabled("cpu")
        ):
            self.refuse("runs under no_grad or autocast, or has a backward pass of its own")
        if func in _MOVES:
            result = self._move(func, args, kwargs)
        elif func in _COMPUTATIONS:
            is_in_place = name.startswith("__i") or (name.endswith("_") and name[0] != "_")
            is_in_place |= kwargs.pop("inplace", False)
            result = getattr(self, f"_on_{_COMPUTATIONS[func]}")(*args, **kwargs)
            if is_in_place:
                result = args[0].copy_(result)
        elif func in _DATA_READS:
            self.refuse("has control flow that depends on a tensor's values")
        else:
            name = func.__self__.__name__ if name == "__get__" else name.strip("_")
            self.refuse(f"uses {name}, which the native network lacks")
        self.traced |= {id(tensor): tensor for tensor in _tensors_in(result)}
        return result

    def refuse(self, problem: str) -> NoReturn:
        """Raises, naming the innermost module that is running. That module may catch the error."""
        names = {id(part): name for name, part in self._module.named_modules() if name}
        frame, subject = inspect.currentframe(), "the network"
        while frame and id(frame.f_locals.get("self")) not in names:
            frame = frame.f_back
        if frame:
            part = frame.f_locals["self"]
            subject = f"{names[id(part)]} ({type(part).__name__})"
        self.refusal = self.refusal or f"{subject} {problem}"
        raise NotLowerable(self.refusal)

    def labels_of(self, source: int, size: int, first: int = 0) -> Tensor:
        features = (source - _STORED_STATE) * _SOURCE + np.arange(first, first + size)
        labels = torch.from_numpy(np.arange(self._samples)[:, None] * _SAMPLE + features)
        self.traced[id(labels)] = labels
        return labels

    def first_sample(self, x: Any) -> Array:
        """Returns the flat labels of one sample, after checking that all samples are alike."""
        if id(x) not in self.traced:
            self.refuse("computes with a number or a tensor that does not come from its inputs")
        labels: Array = x.numpy()
        if labels.dtype != np.int64 or labels.shape[:1] != (self._samples,):
            self.refuse("mixes the samples of a batch")
        labels = labels.reshape(self._samples, -1)
        if (labels - labels[0] % _SAMPLE != np.arange(self._samples)[:, None] * _SAMPLE).any():
            self.refuse("mixes the samples of a batch")
        return labels[0]  # type: ignore[no-any-return]

    def add(self, layer: Layer) -> int:
        if _STORED_STATE in layer.sources or len(self.layers) == _MOST_LAYERS:
            self.refuse(f"needs more than the native network's {_MOST_LAYERS} layers")
        self.layers.append(layer)
        return len(self.layers) - 1

    def source_of(self, labels: Array) -> int:
        """Returns a layer whose outputs are these, and adds one if they must be gathered."""
        if not len(labels):
            self.refuse("computes with an empty tensor")
        terms = _runs(labels)
        source = terms[0].source
        size = self._inputs if source < 0 else self.layers[source].size
        if terms == [Term(source, 0, 0, size)]:
            return source
        return self.add(Layer("sum", len(labels), terms=tuple(terms)))

    def _outputs_of(self, layer: Layer) -> Tensor:
        return self.labels_of(self.add(layer), layer.size)

    def _answer(self, question: str, true_answer: Any, x: Tensor, dim: int | None = None) -> Any:
        if id(x) not in self.traced:
            return true_answer
        if question in ("dtype", "is_floating_point"):
            return torch.float32 if question == "dtype" else True
        if isinstance(true_answer, torch.Size):
            return (self._batch_size, *true_answer[1:])
        return self._batch_size if dim in (0, -x.ndim) else true_answer

    def _move(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for tensor in _tensors_in([*args, *kwargs.values()]):
            self.first_sample(tensor)
        if _MOVES[func] == "getitem":
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if list(_tensors_in(index)) or index[0] not in (slice(None), ...):
                self.refuse("selects samples, or indexes with a tensor")
        result = func(*args, **kwargs)
        for tensor in _tensors_in(result):
            self.traced[id(tensor)] = tensor
            self.first_sample(tensor)
        return result

    def _weights(self, *tensors: Tensor | None) -> tuple[str | None, ...]:
        for tensor in tensors:
            if tensor is not None and (id(tensor) not in self._names or not tensor.is_contiguous()):
                self.refuse("has weights that are not plain parameters")
        return tuple(None if tensor is None else self._names[id(tensor)] for tensor in tensors)

    def _on_each_vector(self, x: Tensor, size: int, layer_for: Callable[[int], Layer]) -> Tensor:
        """A sample may hold several vectors. Each gets a layer, and those share their weights."""
        vectors = self.first_sample(x).reshape(-1, size)
        return torch.cat([self._outputs_of(layer_for(self.source_of(v))) for v in vectors], 1)

    def _on_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        weights, (outputs, inputs) = self._weights(weight, bias), weight.shape
        found = self._on_each_vector(input, inputs, lambda x: Layer("dense", outputs, x, weights))
        return found.view(*input.shape[:-1], outputs)

    def _on_layer_norm(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        weights, size = self._weights(weight, bias), int(np.prod(normalized_shape))
        if len(normalized_shape) == input.ndim or not np.float32(eps) > 0:
            self.refuse("normalises over the batch, or with no epsilon")
        found = self._on_each_vector(
            input, size, lambda x: Layer("layer_norm", size, x, weights, eps)
        )
        return found.view(input.shape)

    def _recurrent(self, kind: str, x: Tensor, h: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Returns the next hidden state. Only fastrl's own RNN is given a stored one."""
        stored, size = _runs(self.first_sample(h))[0], h.shape[1]
        if stored.source != _STORED_STATE:
            self.refuse("is a recurrent cell of your own. The setting rnn gives a native one")
        source = self.source_of(self.first_sample(x))
        layer = Layer(kind, size, source, self._weights(*weights), first_state=stored.first)
        return self.labels_of(self.add(layer), 2 * size if kind == "lstm" else size)

    def _on_lstm_cell(self, x: Tensor, state: Sequence[Tensor], *weights: Tensor) -> Any:
        return self._recurrent("lstm", x, state[0], weights).chunk(2, 1)

    def _on_gru_cell(self, x: Tensor, h: Tensor, *weights: Tensor) -> Tensor:
        return self._recurrent("gru", x, h, weights)

    def _on_sde_log_std(self, features: Tensor, log_std: Tensor, *options: bool) -> Tensor:
        source, weights = self.source_of(self.first_sample(features)), self._weights(log_std)
        return self._outputs_of(
            Layer("sde", log_std.shape[1], source, weights, sde_options=options)
        )

    def _on_expand(self, vector: Tensor, *sizes: int) -> Tensor:
        """A parameter that every sample gets, such as a learned `log_std`."""
        if vector.ndim != 1 or len(sizes) != 2 or sizes[0] is not self._batch_size:
            self.refuse("uses expand, which the native network lacks")
        found = self._outputs_of(Layer("bias", len(vector), weights=self._weights(vector)))
        return found.expand(sizes).contiguous()

    def _on_dropout(self, input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
        if p and training:
            self.refuse("uses dropout, which the native network lacks")
        return self._on_float(input)

    def _on_float(self, x: Tensor) -> Tensor:
        self.first_sample(x)
        return x

    def _on_to(self, x: Tensor, *targets: Any, **named: Any) -> Tensor:
        unchanged = ("cpu", "torch.float32")
        if any(str(target) not in unchanged for target in (*targets, *named.values())):
            self.refuse("converts a tensor to another dtype or device")
        return self._on_float(x)

    def _sum(self, *parts: tuple[Tensor, Any]) -> Tensor:
        shapes = [x.shape if isinstance(x, Tensor) else () for x, _ in parts]
        shape = np.broadcast_shapes(*set(shapes))
        terms = []
        for x, scale in parts:
            if type(scale) not in (int, float, np.float32, np.float64):
                self.refuse("multiplies by something other than a constant number")
            labels = self.first_sample(x).reshape(x.shape[1:])
            if x.ndim != len(shapes[0]):  # Broadcasting would then move the axis of the samples.
                self.refuse("adds tensors of different shapes")
            terms += _runs(np.broadcast_to(labels, shape[1:]).ravel(), float(scale))
        layer = Layer("sum", int(np.prod(shape[1:])), terms=tuple(terms))
        return self._outputs_of(layer).view(shape)

    def _on_mean(self, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        self.first_sample(input)
        if type(dim) is not int or dim % input.ndim == 0:
            self.refuse("uses mean over the samples or over several axes")
        slices = input.split(1, dim)
        self.traced |= {id(part): part for part in slices}
        mean = self._sum(*((part, 1 / len(slices)) for part in slices))
        return mean if keepdim else mean.squeeze(dim)

    def _on_add(self, input: Tensor, other: Tensor, *, alpha: float = 1) -> Tensor:
        return self._sum((input, 1), (other, alpha))

    def _on_sub(self, input: Tensor, other: Tensor, *, alpha: float = 1) -> Tensor:
        return self._sum((input, 1), (other, -alpha))

    def _on_mul(self, input: Tensor, other: Any) -> Tensor:
        return self._sum((input, other))

    def _on_div(self, input: Tensor, other: Any) -> Tensor:
        return self._sum((input, other if isinstance(other, Tensor) else 1 / other))

    _on_truediv = _on_div

    def _on_neg(self, input: Tensor) -> Tensor:
        return self._sum((input, -1))

    def _activation(self, kind: str, x: Tensor, coefficient: float = 0.0) -> Tensor:
        labels = self.first_sample(x)
        layer = Layer(kind, len(labels), self.source_of(labels), coefficient=coefficient)
        return self._outputs_of(layer).view(x.shape)

    def _on_tanh(self, input: Tensor) -> Tensor:
        return self._activation("tanh", input)

    def _on_sigmoid(self, input: Tensor) -> Tensor:
        return self._activation("sigmoid", input)

    def _on_relu(self, input: Tensor) -> Tensor:
        return self._activation("relu", input)

    def _on_leaky_relu(self, input: Tensor, negative_slope: float = 0.01) -> Tensor:
        return self._activation("leaky_relu", input, float(negative_slope))

    def _on_elu(self, input: Tensor, alpha: float = 1.0) -> Tensor:
        return self._activation("elu", input, float(alpha))

    def _on_gelu(self, input: Tensor, approximate: str = "none") -> Tensor:
        return self._activation({"none": "gelu", "tanh": "tanh_gelu"}[approximate], input)

    def _on_silu(self, input: Tensor) -> Tensor:
        return self._activation("silu", input)

    def _on_hardtanh(self, input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
        if min_val != -max_val:
            self.refuse("uses hardtanh with unequal bounds, which the native network lacks")
        return self._activation("hardtanh", input, float(max_val))


def _graph_of(tracer: _Tracer, outputs: Mapping[str, Tensor], order: Sequence[str]) -> LayerGraph:
    heads, for_acting = {}, {}
    for name, output in outputs.items():
        labels = tracer.first_sample(output)
        if name in HEADS:
            heads[name] = tracer.source_of(labels)
        elif name == SDE_FEATURES:
            for_acting[name] = tracer.add(Layer("sum", len(labels), terms=tuple(_runs(labels))))
        else:
            for_acting[name] = _runs(labels)[0].source
    # A mask and a loss overwrite a head, so it needs a linear layer that nothing else reads.
    readers = LayerGraph(tuple(tracer.layers), heads).count_readers()
    for name, last in heads.items():
        if last == INPUTS or readers[last] > 1 or not tracer.layers[last].is_linear:
            size = outputs[name].shape[1]
            heads[name] = tracer.add(Layer("sum", size, terms=(Term(last, 0, 0, size),)))

    # The order of the layers is the order in which their gradients are added, so it decides a
    # seed's exact result. It follows the order of the parameters.
    def place(head: str) -> int:
        names = tracer.layers[heads[head]].weights
        return order.index(names[0]) if names and names[0] else len(order)

    in_order = {head: heads[head] for head in sorted(heads, key=place)}
    return LayerGraph(tuple(tracer.layers), in_order | for_acting).simplified()


def trace(
    module: nn.Module, outputs: Sequence[str], input_spec: InputSpec, samples: int = 2
) -> LayerGraph:
    """Returns the layers with which an `ActorCritic` computes `outputs`, in its current mode."""
    tracer = _Tracer(module, input_spec.size, samples)
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            inputs = tracer.labels_of(INPUTS, input_spec.size)
            hidden_states = {
                name: tracer.labels_of(_STORED_STATE, width(columns), columns.start)
                for name, columns in input_spec.hidden_states.items()
            }
            with tracer:
                found = module(inputs, outputs, RnnState(hidden_states))
        graph = _graph_of(tracer, found, [name for name, _ in module.named_parameters()])
    except Exception as error:
        raise NotLowerable(tracer.refusal or f"tracing the modules failed: {error!r}") from None
    if tracer.refusal:
        raise NotLowerable(tracer.refusal)

    references = [weakref.ref(tensor) for tensor in tracer.traced.values()]
    del inputs, hidden_states, found
    tracer.traced.clear()
    if any(reference() is not None for reference in references):
        raise NotLowerable("a module keeps a tensor that it computed, for use elsewhere")
    return graph
