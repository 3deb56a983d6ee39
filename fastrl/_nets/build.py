"""From settings and a caller's own modules to an actor and a critic."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from fastrl._backends import Backends
from fastrl._distributions import Distribution
from fastrl._errors import FastRLError
from fastrl._machine import require_memory
from fastrl._nets.autograd import TorchNetwork
from fastrl._nets.base import Network
from fastrl._nets.modules import ActorCritic, Mlp, Parts
from fastrl._nets.native import NativeNetwork
from fastrl._normalize import ObservationScaler
from fastrl._seeds import Purpose, stream_key
from fastrl._settings.agent import AgentSettings

# A small last layer starts the policy near uniform, whatever it observes.
_POLICY_GAIN = 0.01
_VALUE_GAIN = 1.0
_PROBE_ROWS = 2
# Weights, gradients and Adam's moments, and the float64 copies that initialising takes.
_BYTES_PER_PARAMETER = 48
_TILE_BYTES_PER_UNIT = 1024


def build_networks(
    input_shape: Sequence[int],
    distribution: Distribution,
    own: Parts,
    settings: AgentSettings,
    scaler: ObservationScaler | None,
    backends: Backends,
) -> tuple[Network, Network]:
    """The actor and the critic, which are one network unless they have separate optimisers."""
    parts = _complete(own, input_shape, distribution.size, settings, backends)
    log_std = None
    if distribution.gaussian:
        log_std = torch.full((distribution.size,), settings.log_std_init, dtype=torch.float32)
    actor_heads = dict.fromkeys(distribution.heads, distribution.size)

    def network(held: Parts, log_std: Tensor | None, head_sizes: dict[str, int]) -> Network:
        module = ActorCritic(input_shape, held, log_std)
        if backends.net == "native":
            return NativeNetwork(module, head_sizes, scaler, backends.threads)
        return TorchNetwork(module, head_sizes, scaler, backends.device)

    if not settings.separate_critic:
        both = network(parts, log_std, {**actor_heads, "value": 1})
        return both, both
    assert parts.actor is not None and parts.critic is not None
    if parts.encoder is not None or set(parts.actor.parameters()) & set(parts.critic.parameters()):
        raise FastRLError("an actor and a critic with separate optimisers cannot share parameters")
    return (
        network(Parts(actor=parts.actor), log_std, actor_heads),
        network(Parts(critic=parts.critic), None, {"value": 1}),
    )


def _complete(
    own: Parts,
    input_shape: Sequence[int],
    actions: int,
    settings: AgentSettings,
    backends: Backends,
) -> Parts:
    """Checks the caller's modules, and makes MLPs for the parts that are missing."""
    if own.present() and settings.shared_trunk:
        raise FastRLError("shared_trunk shapes the built-in networks only: pass an encoder instead")

    def mlp(stream: int, sizes: Sequence[int], head_gain: float | None) -> Mlp:
        parameters = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
        require_memory(
            _BYTES_PER_PARAMETER * parameters
            + _TILE_BYTES_PER_UNIT * backends.threads * sum(sizes),
            f"a network of {parameters:,} parameters (net_arch)",
        )
        rng = np.random.default_rng(stream_key(settings.seed, Purpose.WEIGHTS, stream))
        return Mlp(sizes, settings.activation, head_gain, rng, orthogonal=settings.ortho_init)

    encoder, actor, critic = own.encoder, own.actor, own.critic
    actor_arch = settings.net_arch
    critic_arch = actor_arch if settings.critic_net_arch is None else settings.critic_net_arch
    width = math.prod(input_shape)
    if settings.shared_trunk and actor_arch:
        encoder = mlp(0, (width, *actor_arch), None)
        width, actor_arch, critic_arch = actor_arch[-1], (), ()
    elif own.present():
        features = torch.zeros(
            _PROBE_ROWS, *input_shape, dtype=torch.float32, device=backends.device
        )
        if encoder is not None:
            features = _probe("encoder", encoder, features)
            width = features[0].numel()
        if actor is not None:
            _probe("actor", actor, features, (actions,))
        if critic is not None:
            _probe("critic", critic, features, (1,), ())
    return Parts(
        encoder,
        mlp(1, (width, *actor_arch, actions), _POLICY_GAIN) if actor is None else actor,
        mlp(2, (width, *critic_arch, 1), _VALUE_GAIN) if critic is None else critic,
    )


def _probe(name: str, module: nn.Module, inputs: Tensor, *row_shapes: tuple[int, ...]) -> Tensor:
    """Runs a caller's module once, so that a misfit shows at construction."""
    for key, parameter in module.named_parameters():
        if parameter.dtype != torch.float32:
            raise FastRLError(f"the {name}'s parameter {key} is {parameter.dtype}, not float32")
    try:
        with torch.no_grad():
            output = module.to(inputs.device).eval()(inputs.clone())
    except Exception as error:
        raise FastRLError(
            f"the {name} failed on float32 inputs of shape {list(inputs.shape)}: {error}"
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
