"""Writes the layers of a traced network as statements of C."""

from collections.abc import Mapping

from torch import Tensor

from fastrl._models.networks.layer_graph import INPUTS, Layer, LayerGraph
from fastrl._training.export.c_text import Source, literal
from fastrl._utils.errors import FastRLError

# In each, {x} is the input and {c} is the layer's coefficient.
_ACTIVATIONS = {
    "tanh": "tanhf({x})",
    "sigmoid": "fastrl_sigmoid({x})",
    "relu": "{x} < 0.0f ? 0.0f : {x}",
    "leaky_relu": "{x} < 0.0f ? {c} * {x} : {x}",
    "elu": "{x} < 0.0f ? {c} * expm1f({x}) : {x}",
    "gelu": "0.5f * {x} * (1.0f + erff(0.70710678f * {x}))",
    "tanh_gelu": "{x} * fastrl_sigmoid(1.5957691f * {x} * (1.0f + 0.044715f * {x} * {x}))",
    "silu": "{x} * fastrl_sigmoid({x})",
    "hardtanh": "fastrl_clip({x}, -{c}, {c})",
}
_GATES = {"lstm": 4, "gru": 3}


def variable(source: int) -> str:
    """The array that holds a layer's outputs."""
    return "inputs" if source == INPUTS else f"layer{source}"


def _activation(function: str, coefficient: float, x: str, y: str, size: int) -> str:
    formula = _ACTIVATIONS[function].format(x=f"{x}[i]", c=literal(coefficient))
    return f"for (int i = 0; i < {size}; i++) {y}[i] = {formula};"


def _write_layer(source: Source, layer: Layer, y: str, weights: list[str], inputs: int) -> None:
    """`weights` are the names of the layer's arrays, and `inputs` is the size of its source."""
    x, size, kind = variable(layer.source or 0), layer.size, layer.kind
    if kind == "sum":
        source.write(f"float {y}[{size}] = {{0.0f}};")
        for origin, first, target, count, scale in layer.terms:
            arguments = f"{variable(origin)} + {first}, {literal(scale)}, {y} + {target}, {count}"
            source.write(f"fastrl_add({arguments});")
    elif kind == "bias":
        source.write(f"const float *{y} = {weights[0]};")
    elif kind == "dense":
        source.write(f"float {y}[{size}];")
        source.write(f"fastrl_dense({', '.join(weights)}, {x}, {inputs}, {y}, {size});")
        if layer.activation != "none":
            source.write(_activation(layer.activation, 1, y, y, size))
    elif kind == "layer_norm":
        epsilon = literal(layer.coefficient)
        source.write(f"float {y}[{size}];")
        source.write(f"fastrl_layer_norm({', '.join(weights)}, {epsilon}, {x}, {y}, {size});")
    elif kind in _GATES:
        gates, (of_input, of_state, input_bias, state_bias) = _GATES[kind] * size, weights
        source.write(f"""
            float {y}[FASTRL_HIDDEN_SIZE], of_input[{gates}], of_state[{gates}];
            fastrl_dense({of_input}, {input_bias}, {x}, {inputs}, of_input, {gates});
            fastrl_dense({of_state}, {state_bias}, hidden, {size}, of_state, {gates});
            fastrl_{kind}(of_input, of_state, hidden, {y}, {size});
        """)
    elif kind in _ACTIVATIONS:
        source.write(f"float {y}[{size}];")
        source.write(_activation(kind, layer.coefficient, x, y, size))
    else:
        raise FastRLError(f"the format c has no layer {kind}")


def write_layers(
    source: Source, graph: LayerGraph, parameters: Mapping[str, Tensor], inputs: int
) -> None:
    """The statements read the array `inputs`, of that size, and declare one for each layer."""
    for index, layer in enumerate(graph.layers):
        weights = [
            "0" if name is None else source.array(name, parameters[name].detach().numpy())
            for name in layer.weights
        ]
        size = inputs if layer.source in (None, INPUTS) else graph.layers[layer.source].size
        _write_layer(source, layer, variable(index), weights, size)
