"""From settings and a caller's own modules to an actor and a critic."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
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
from fastrl._nets.base import Network, copied
from fastrl._nets.modules import ActorCritic, Mlp, Parts
from fastrl._nets.native import NativeNetwork
from fastrl._normalize import Scaling
from fastrl._seeds import Purpose, stream_key
from fastrl._settings.agent import AgentSettings

# A small last layer starts the policy near uniform, whatever it observes.
POLICY_GAIN = 0.01
VALUE_GAIN = 1.0
PROBE_ROWS = 2
# Weights, gradients and Adam's moments, and the float64 copies that initialising takes.
_BYTES_PER_PARAMETER = 48
_TILE_BYTES_PER_UNIT = 1024


def build_networks(
    input_shape: Sequence[int],
    distribution: Distribution,
    own: Parts,
    settings: AgentSettings,
    scaler: Scaling | None,
    backends: Backends,
) -> tuple[Network, Network | None]:
    """The actor and the critic, which are one network unless they have separate optimisers.

    A linear baseline is no network, so then there is no critic here.
    """
    if own.critic is not None and settings.layout.linear_baseline:
        raise FastRLError(
            "baseline linear takes the place of a critic, so it cannot go with critic="
        )
    values = distribution.size if settings.layout.action_values else 1
    parts, hidden = _complete(own, input_shape, distribution.size, values, settings, backends)
    extras = spread_arguments(distribution, hidden, settings, backends)
    if settings.layout.auxiliary_head:
        if parts.encoder is None and (own.actor is not None or not settings.net_arch):
            raise FastRLError(
                "the auxiliary head trains features that the actor reads, so it needs the built-in"
                " actor with a hidden layer, or an encoder"
            )
        extras["aux_critic"] = new_mlp(settings, backends, 4, (hidden, 1), VALUE_GAIN)
    heads = dict.fromkeys(distribution.heads, distribution.size)

    network = partial(as_network, scaler=scaler, backends=backends)
    if not settings.layout.separate_critic:
        module = ActorCritic(input_shape, parts, **extras, value_size=values)
        both = network(module, {**heads, "value": values})
        return both, both
    critic = None if parts.critic is None else _apart(parts, parts.critic, settings)
    heads |= {"value": 1} if settings.layout.auxiliary_head else {}
    return (
        network(ActorCritic(input_shape, replace(parts, critic=None), **extras), heads),
        None
        if critic is None
        else network(ActorCritic(input_shape, Parts(critic=critic)), {"value": 1}),
    )


def as_network(
    module: ActorCritic, head_sizes: dict[str, int], scaler: Scaling | None, backends: Backends
) -> Network:
    if backends.net == "native":
        return NativeNetwork(module, head_sizes, scaler, backends.threads)
    return TorchNetwork(module, head_sizes, scaler, backends.device)


def _apart(parts: Parts, critic: nn.Module, settings: AgentSettings) -> nn.Module:
    """The critic as a network of its own. Where sharing is no option, it gets its own encoder."""
    of_actor = {
        p for part in (parts.encoder, parts.actor) if part is not None for p in part.parameters()
    }
    has_encoder = parts.encoder is not None
    if of_actor & set(critic.parameters()) or (has_encoder and not settings.layout.copies_encoder):
        raise FastRLError("an actor and a critic with separate optimisers cannot share parameters")
    if parts.encoder is None:
        return critic
    return nn.Sequential(copied(parts.encoder, "the encoder"), critic)


def new_mlp(
    settings: AgentSettings,
    backends: Backends,
    stream: int,
    sizes: Sequence[int],
    head_gain: float | None,
) -> Mlp:
    parameters = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
    require_memory(
        _BYTES_PER_PARAMETER * parameters + _TILE_BYTES_PER_UNIT * backends.threads * sum(sizes),
        f"a network of {parameters:,} parameters (net_arch)",
    )
    rng = np.random.default_rng(stream_key(settings.seed, Purpose.WEIGHTS, stream))
    return Mlp(sizes, settings.activation, head_gain, rng, orthogonal=settings.ortho_init)


def spread_arguments(
    distribution: Distribution, hidden: int, settings: AgentSettings, backends: Backends
) -> dict[str, Any]:
    """What gives a Gaussian its log_std, as arguments of ActorCritic."""
    if "log_std" not in distribution.heads:
        return {}
    start = torch.full((distribution.size,), settings.log_std_init, dtype=torch.float32)
    if settings.layout.std_mode != "state_dependent":
        return {"log_std": nn.Parameter(start, requires_grad=settings.layout.std_mode == "learned")}
    head = new_mlp(settings, backends, 3, (hidden, distribution.size), POLICY_GAIN)
    head.layers[0].load_state_dict(
        {"weight": torch.zeros(distribution.size, hidden), "bias": start}
    )
    return {"log_std_head": head}


def _complete(
    own: Parts,
    input_shape: Sequence[int],
    actions: int,
    values: int,
    settings: AgentSettings,
    backends: Backends,
) -> tuple[Parts, int]:
    """Checks the caller's modules, and makes MLPs for the parts that are missing.

    Also gives the width of what the side heads read.
    """
    if own.present() and settings.shared_trunk:
        raise FastRLError("shared_trunk shapes the built-in networks only: pass an encoder instead")
    mlp = partial(new_mlp, settings, backends)
    encoder, actor, critic = own.encoder, own.actor, own.critic
    actor_arch = settings.net_arch
    critic_arch = actor_arch if settings.critic_net_arch is None else settings.critic_net_arch
    width = math.prod(input_shape)
    if settings.shared_trunk and actor_arch:
        encoder = mlp(0, (width, *actor_arch), None)
        width, actor_arch, critic_arch = actor_arch[-1], (), ()
    elif own.present():
        features = torch.zeros(
            PROBE_ROWS, *input_shape, dtype=torch.float32, device=backends.device
        )
        if encoder is not None:
            features = probe("encoder", encoder, features)
            width = features[0].numel()
        if actor is not None:
            probe("actor", actor, features, (actions,))
        if critic is not None:
            probe("critic", critic, features, (values,), *[()] * (values == 1))
    if actor is None:
        actor = mlp(1, (width, *actor_arch, actions), POLICY_GAIN)
    if critic is None and not settings.layout.linear_baseline:
        critic = mlp(2, (width, *critic_arch, values), VALUE_GAIN)
    return Parts(encoder, actor, critic), actor.sizes[-2] if isinstance(actor, Mlp) else width


def probe(name: str, module: nn.Module, inputs: Tensor, *row_shapes: tuple[int, ...]) -> Tensor:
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
    allowed = [(PROBE_ROWS, *shape) for shape in row_shapes or [output.shape[1:]]]
    if output.shape not in allowed:
        raise FastRLError(
            f"for {PROBE_ROWS} rows the {name} must return shape {list(allowed[0])},"
            f" not {list(output.shape)}"
        )
    return output
