"""The torch modules that give a network its shape, its first weights and their names."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from fastrl._errors import FastRLError
from fastrl._spaces import Array

ACTIVATIONS: dict[str, type[nn.Module]] = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU}
HIDDEN_GAIN = math.sqrt(2)
_Weights = tuple[Array, Array]


@dataclass(frozen=True)
class Parts:
    """`encoder` feeds both `actor` and `critic`. None is a part that is absent, or not chosen."""

    encoder: nn.Module | None = None
    actor: nn.Module | None = None
    critic: nn.Module | None = None

    def __post_init__(self) -> None:
        for name, part in self.present().items():
            if not isinstance(part, nn.Module):
                raise FastRLError(f"{name} must be a torch.nn.Module instance, not {part!r}")

    def present(self) -> dict[str, nn.Module]:
        return {name: part for name, part in vars(self).items() if part is not None}


class ActorCritic(nn.Module):
    """Maps rows of observations to the heads policy, log_std and value, each [rows, size].

    The side heads read a built-in actor's last hidden layer, or else what the actor reads.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        parts: Parts,
        log_std: nn.Parameter | None = None,
        log_std_head: "Mlp | None" = None,
        aux_critic: "Mlp | None" = None,
        value_size: int = 1,
    ) -> None:
        super().__init__()
        self.input_shape, self._value_size = tuple(input_shape), value_size
        self.log_std = log_std
        self.encoder, self.actor, self.critic = parts.encoder, parts.actor, parts.critic
        self.log_std_head, self.aux_critic = log_std_head, aux_critic

    def side_heads(self) -> dict[str, "Mlp"]:
        layers = {"log_std": self.log_std_head, "value": self.aux_critic}
        return {head: layer for head, layer in layers.items() if layer is not None}

    def forward(self, rows: Tensor, heads: Collection[str]) -> dict[str, Tensor]:
        features = rows.unflatten(1, self.input_shape)
        if self.encoder is not None:
            features = self.encoder(features)
        sides: dict[str, nn.Module] = {
            head: layer for head, layer in self.side_heads().items() if head in heads
        }
        if sides and isinstance(self.actor, Mlp):
            hidden = self.actor.hidden(features)
            sides |= {"policy": self.actor.layers[-1]} if "policy" in heads else {}
            outputs = {head: layer(hidden) for head, layer in sides.items()}
        else:
            # On a copy, since the actor may work in place.
            outputs = {head: layer(features.clone()) for head, layer in sides.items()}
            if "policy" in heads and self.actor is not None:
                outputs["policy"] = self.actor(features)
        if "log_std" in heads and self.log_std is not None:
            outputs["log_std"] = self.log_std.expand(len(rows), -1)
        if "value" in heads and self.critic is not None:
            outputs["value"] = self.critic(features).reshape(-1, self._value_size)
        return outputs


class Mlp(nn.Module):
    """Dense layers on flattened inputs, each followed by the activation unless it is a head."""

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str,
        head_gain: float | None,
        rng: np.random.Generator,
        *,
        orthogonal: bool = True,
    ) -> None:
        super().__init__()
        gains = [HIDDEN_GAIN] * (len(sizes) - 1)
        self.activations = [activation] * len(gains)
        if head_gain is not None:
            gains[-1], self.activations[-1] = head_gain, "none"
        self.nonlinearity = ACTIVATIONS[activation]()
        self.layers = nn.ModuleList(
            _layer(*(_orthogonal(*shape, gain, rng) if orthogonal else _uniform(*shape, rng)))
            for shape, gain in zip(pairwise(sizes), gains, strict=True)
        )
        self.sizes = tuple(sizes)

    def hidden(self, x: Tensor) -> Tensor:
        """What the last layer reads."""
        x = x.reshape(-1, self.sizes[0])
        for layer in islice(self.layers, len(self.layers) - 1):
            x = self.nonlinearity(layer(x))
        return x

    def forward(self, x: Tensor) -> Tensor:
        last: Tensor = self.layers[-1](self.hidden(x))
        if self.activations[-1] != "none":
            last = self.nonlinearity(last)
        return last


def _orthogonal(inputs: int, outputs: int, gain: float, rng: np.random.Generator) -> _Weights:
    q, r = np.linalg.qr(rng.standard_normal((max(inputs, outputs), min(inputs, outputs))))
    q *= gain * np.sign(np.diag(r))
    return q if outputs >= inputs else q.T, np.zeros(outputs)


def _uniform(inputs: int, outputs: int, rng: np.random.Generator) -> _Weights:
    """nn.Linear's own distribution."""
    bound = 1 / math.sqrt(inputs)
    return rng.uniform(-bound, bound, (outputs, inputs)), rng.uniform(-bound, bound, outputs)


def _layer(weight: Array, bias: Array) -> nn.Linear:
    """Leaves torch's global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        layer = nn.Linear(weight.shape[1], weight.shape[0], device="cpu", dtype=torch.float32)
    layer.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
    return layer
