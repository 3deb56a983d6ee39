"""The pieces that actors and critics are put together from."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrl._backends import Backends
from fastrl._distributions import Distribution
from fastrl._errors import FastRLError
from fastrl._machine import require_memory
from fastrl._nets.autograd import TorchNetwork
from fastrl._nets.base import Network
from fastrl._nets.cnn import Cnn
from fastrl._nets.inputs import Inputs
from fastrl._nets.modules import ActorCritic, Mlp, given_to
from fastrl._nets.native import NativeNetwork
from fastrl._nets.recurrent import Recurrent
from fastrl._nets.view import View
from fastrl._seeds import Purpose, stream_key
from fastrl._settings.agent import AgentSettings
from fastrl._spaces.traits import Traits

# A small last layer starts the policy near uniform, whatever it observes.
POLICY_GAIN = 0.01
VALUE_GAIN = 1.0
_PROBE_ROWS = 2
# Weights, gradients and Adam's moments, and the float64 copies that initialising takes.
_BYTES_PER_PARAMETER = 48
_TILE_BYTES_PER_UNIT = 1024


class Stream:
    """Each part's weights have their own. These numbers decide what a seed gives."""

    TRUNK, ACTOR, CRITIC, LOG_STD, AUXILIARY, CNN, ACTOR_RNN, CRITIC_RNN = range(8)
    FIRST_Q_CRITIC = 16


@dataclass(frozen=True)
class Workshop:
    inputs: Inputs
    distribution: Distribution
    traits: Traits
    actor_view: View
    critic_view: View
    settings: AgentSettings
    backends: Backends

    @property
    def is_central(self) -> bool:
        return self.traits.state_space is not None

    @property
    def critic_arch(self) -> tuple[int, ...]:
        s = self.settings
        return s.net_arch if s.critic_net_arch is None else s.critic_net_arch

    def network(self, module: ActorCritic, head_sizes: dict[str, int], view: View) -> Network:
        if self.backends.net == "native":
            return NativeNetwork(module, head_sizes, view, self.backends.threads)
        return TorchNetwork(module, head_sizes, view, self.backends.device)

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng(stream_key(self.settings.seed, Purpose.WEIGHTS, stream))

    def mlp(self, stream: int, sizes: Sequence[int], head_gain: float | None) -> Mlp:
        s, parameters = self.settings, sum((n + 1) * m for n, m in pairwise(sizes))
        tiles = _TILE_BYTES_PER_UNIT * self.backends.threads * sum(sizes)
        require_memory(
            _BYTES_PER_PARAMETER * parameters + tiles,
            f"a network of {parameters:,} parameters (net_arch)",
        )
        return Mlp(sizes, s.activation, head_gain, self._rng(stream), orthogonal=s.ortho_init)

    def rnn(self, stream: int, inputs: int, **options: Any) -> Recurrent:
        s, layout = self.settings, self.settings.layout
        assert layout.rnn is not None
        size = layout.rnn_size
        require_memory(4 * _BYTES_PER_PARAMETER * size * (inputs + size), f"rnn_size {size:,}")
        rng = self._rng(stream)
        return Recurrent(layout.rnn, inputs, size, rng, orthogonal=s.ortho_init, **options)

    def encoder(self, own: nn.Module | None) -> tuple[nn.Module | None, Tensor]:
        """The caller's, or the CNN, or none; and an example of what follows it."""
        if self.traits.cnn:
            own = Cnn(self.inputs, self._rng(Stream.CNN), orthogonal=self.settings.ortho_init)
        example = self.zeros(*self.inputs.shape)
        return own, example if own is None else self.probe("encoder", own, example, raw=True)

    def spread_arguments(self, hidden: int) -> dict[str, Any]:
        """What gives a Gaussian its log_std, as arguments of ActorCritic."""
        if "log_std" not in self.distribution.heads:
            return {}
        dims, mode = self.distribution.dims, self.settings.layout.std_mode
        start = torch.full((dims,), self.settings.log_std_init, dtype=torch.float32)
        if mode != "state_dependent":
            return {"log_std": nn.Parameter(start, requires_grad=mode == "learned")}
        head = self.mlp(Stream.LOG_STD, (hidden, dims), POLICY_GAIN)
        head.layers[0].load_state_dict({"weight": torch.zeros(dims, hidden), "bias": start})
        return {"log_std_head": head}

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(_PROBE_ROWS, *shape, dtype=torch.float32, device=self.backends.device)

    def probe(
        self, name: str, module: nn.Module, example: Tensor, *row_shapes: tuple[int, ...], raw: bool
    ) -> Tensor:
        """Runs a caller's module once, so that a misfit shows at construction.

        `raw` says that the example stands for the observation itself.
        """
        for key, parameter in module.named_parameters():
            if parameter.dtype != torch.float32:
                raise FastRLError(f"the {name}'s parameter {key} is {parameter.dtype}, not float32")
        given = given_to(module, example.clone(), self.inputs if raw else None)
        try:
            with torch.no_grad():
                output = module.to(example.device).eval()(given)
        except Exception as error:
            raise FastRLError(
                f"the {name} failed on float32 inputs of shape {_shapes(given)}: {error}"
            ) from error
        if not isinstance(output, Tensor) or output.dtype != torch.float32:
            found = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise FastRLError(f"the {name} must return a float32 tensor, not {found}")
        allowed = [(_PROBE_ROWS, *shape) for shape in row_shapes or [output.shape[1:]]]
        if output.shape not in allowed:
            raise FastRLError(
                f"for {_PROBE_ROWS} rows the {name} must return shape {list(allowed[0])},"
                f" not {list(output.shape)}"
            )
        return output


def _shapes(given: Any) -> Any:
    if isinstance(given, dict):
        return {key: _shapes(part) for key, part in given.items()}
    return tuple(map(_shapes, given)) if isinstance(given, tuple) else list(given.shape)
