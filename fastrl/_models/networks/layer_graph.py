"""The native network's layers as Python describes them. csrc/nn/layers has their kernels."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from fastrl._utils.extension import core

INPUTS: int = core.INPUT
"""The source of a layer that reads the network's inputs. Any other source is a layer's index."""
HEADS = ("policy", "log_std", "value")
"""The outputs that have gradients. The others serve only for acting."""


class Term(NamedTuple):
    """outputs[target : target + size] += scale * source[first : first + size]"""

    source: int
    first: int
    target: int
    size: int
    scale: float = 1.0


@dataclass(frozen=True)
class Layer:
    kind: str
    """`dense`, `bias`, `layer_norm`, `sum`, `lstm`, `gru`, `sde`, or an activation's name."""
    size: int
    source: int | None = None
    """A bias has no source, and a sum has its own in `terms`."""
    weights: tuple[str | None, ...] = ()
    """The names of its parameters in the module. None is one that it does without."""
    coefficient: float = 0.0
    """A layer norm's epsilon, ELU's alpha, leaky ReLU's slope, or hard tanh's bound."""
    activation: str = "none"
    """The function that is fused into a dense layer."""
    terms: tuple[Term, ...] = ()
    first_state: int = 0
    """The column of an input vector where a recurrent layer's hidden state begins."""
    sde_options: tuple[bool, ...] = ()
    """The last two arguments of `sde_log_std`."""

    @property
    def sources(self) -> list[int]:
        return [term.source for term in self.terms] if self.source is None else [self.source]

    @property
    def is_linear(self) -> bool:
        return self.kind in ("dense", "bias", "sum") and self.activation == "none"

    def renumbered(self, new_index: Mapping[int, int]) -> "Layer":
        terms = tuple(term._replace(source=new_index[term.source]) for term in self.terms)
        source = None if self.source is None else new_index[self.source]
        return replace(self, source=source, terms=terms)

    def add_to(self, graph: core.Graph, parameters: Mapping[str, Tensor]) -> None:
        tensors = [None if name is None else parameters[name].detach() for name in self.weights]
        if self.kind == "sum":
            graph.add_sum(self.size, self.terms)
        elif self.source is None:
            graph.add_bias(tensors[0])
        elif self.kind == "dense":
            graph.add_dense(self.source, tensors[0], tensors[1], self.activation)
        elif self.kind == "layer_norm":
            graph.add_layer_norm(self.source, tensors[0], tensors[1], self.coefficient)
        elif self.kind == "sde":
            graph.add_sde_log_std(self.source, tensors[0], *self.sde_options)
        elif self.kind in ("lstm", "gru"):
            graph.add_recurrent(self.source, self.kind, self.first_state, *tensors)
        else:
            graph.add_elementwise(self.source, self.kind, self.coefficient)


def _fits_into_dense(layer: Layer) -> bool:
    """A dense layer can apply these functions, whose derivatives follow from their outputs."""
    return layer.kind in ("tanh", "relu") or (layer.kind == "elu" and layer.coefficient == 1)


@dataclass(frozen=True)
class LayerGraph:
    layers: tuple[Layer, ...]
    outputs: Mapping[str, int]
    """The layer of each head, of each next hidden state, and of gSDE's features."""

    def count_readers(self) -> Counter[int]:
        """How many layers and outputs read each layer."""
        of_layers = Counter(source for layer in self.layers for source in set(layer.sources))
        return of_layers + Counter(self.outputs.values())

    def simplified(self) -> "LayerGraph":
        """Fuses activations into dense layers, and leaves out what no output depends on."""
        layers, readers = list(self.layers), self.count_readers()
        for index, layer in enumerate(layers):
            source = layer.source
            if source is None or source == INPUTS or readers[source] > 1:
                continue
            before = layers[source]
            if _fits_into_dense(layer) and before.kind == "dense" and before.is_linear:
                layers[index] = replace(before, activation=layer.kind)

        # Each output's layers follow those of the outputs before it.
        kept: list[Layer] = []
        new_index = {INPUTS: INPUTS}
        for last in self.outputs.values():
            needed = {last}
            for index in range(last, INPUTS, -1):
                if index in needed:
                    needed.update(layers[index].sources)
            for index in sorted(needed - new_index.keys()):
                new_index[index] = len(kept)
                kept.append(layers[index].renumbered(new_index))
        return LayerGraph(tuple(kept), {name: new_index[i] for name, i in self.outputs.items()})

    def compiled(self, inputs: int, parameters: Mapping[str, Tensor], flat: Tensor) -> core.Graph:
        """The trained `parameters` must be views of `flat`."""
        graph = core.Graph(inputs, flat)
        for layer in self.layers:
            layer.add_to(graph, parameters)
        return graph
