"""From settings and a caller's own modules to an actor, and critics of observation and action."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastrl._backends import Backends
from fastrl._distributions import Distribution
from fastrl._errors import FastRLError
from fastrl._nets.base import Network, copied
from fastrl._nets.build import (
    POLICY_GAIN,
    PROBE_ROWS,
    VALUE_GAIN,
    as_network,
    new_mlp,
    probe,
    spread_arguments,
)
from fastrl._nets.modules import ActorCritic, Mlp, Parts
from fastrl._normalize import ObservationScaler
from fastrl._seeds import Purpose, stream_key
from fastrl._settings.agent import AgentSettings

_ACTOR_STREAM, _FIRST_CRITIC_STREAM = 1, 16


class _ActionValue(nn.Module):
    """Splits rows into observations and actions, for a caller's encoder or critic."""

    def __init__(
        self, input_shape: Sequence[int], encoder: nn.Module | None, head: nn.Module
    ) -> None:
        super().__init__()
        self._input_shape, self.encoder, self.head = tuple(input_shape), encoder, head

    def forward(self, rows: Tensor) -> Tensor:
        size = math.prod(self._input_shape)
        features, actions = rows[:, :size].clone().unflatten(1, self._input_shape), rows[:, size:]
        if self.encoder is not None:
            features = self.encoder(features)
        given = [features, actions.clone()]
        if isinstance(self.head, Mlp):
            width = self.head.sizes[0] - actions.shape[1]
            given = [torch.cat([features.reshape(-1, width), actions], 1)]
        values: Tensor = self.head(*given)
        return values


def _own_critics(given: nn.Module, count: int, seed: int) -> list[nn.Module]:
    """Twins that start alike would stay alike, so a copy gets weights of its own."""
    if isinstance(given, nn.ModuleList):
        if len(given) != count:
            raise FastRLError(f"critic is a list of {len(given)} modules, but n_critics is {count}")
        return list(given)
    critics = [given]
    for index in range(1, count):
        twin = copied(given, "the critic").cpu()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(
                stream_key(seed, Purpose.WEIGHTS, _FIRST_CRITIC_STREAM + index)
            )
            for part in twin.modules():
                is_trained = any(p.requires_grad for p in part.parameters(recurse=False))
                if is_trained and callable(reset := getattr(part, "reset_parameters", None)):
                    reset()
        if all(
            a.equal(b.cpu()) for a, b in zip(twin.parameters(), given.parameters(), strict=True)
        ):
            raise FastRLError(
                f"the critic has no reset_parameters to make its twins differ: pass a"
                f" torch.nn.ModuleList of {count} critics"
            )
        critics.append(twin)
    return critics


def build_q_networks(
    input_shape: Sequence[int],
    distribution: Distribution,
    own: Parts,
    count: int,
    settings: AgentSettings,
    scaler: ObservationScaler | None,
    backends: Backends,
) -> tuple[Network, list[Network]]:
    """Each of the `count` critics gets its own copy of an encoder."""
    inputs, actions = math.prod(input_shape), distribution.size

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(PROBE_ROWS, *shape, dtype=torch.float32, device=backends.device)

    actor, width = own.actor, inputs
    if own.encoder is not None or actor is not None:
        features = zeros(*input_shape)
        features = features if own.encoder is None else probe("encoder", own.encoder, features)
        width = features[0].numel()
        if actor is not None:
            probe("actor", actor, features, (actions,))
    if actor is None:
        actor = new_mlp(
            settings, backends, _ACTOR_STREAM, (width, *settings.net_arch, actions), POLICY_GAIN
        )

    if own.critic is None:
        arch = settings.net_arch if settings.critic_net_arch is None else settings.critic_net_arch
        streams = range(_FIRST_CRITIC_STREAM, _FIRST_CRITIC_STREAM + count)
        sizes = (width + actions, *arch, 1)
        heads: list[nn.Module] = [
            new_mlp(settings, backends, s, sizes, VALUE_GAIN) for s in streams
        ]
    else:
        heads = _own_critics(own.critic, count, settings.seed)
    trained = [
        p for part in (own.encoder, actor, *heads) if part is not None for p in part.parameters()
    ]
    if len(set(trained)) < len(trained):
        raise FastRLError(
            "the actor and the critics have an optimiser each, and cannot share parameters"
        )

    critics = []
    for critic in heads:
        if own.encoder is not None or own.critic is not None:
            encoder = None if own.encoder is None else copied(own.encoder, "the encoder")
            critic = _ActionValue(input_shape, encoder, critic)
            probe(
                "critic, called with observations and actions,",
                critic,
                zeros(inputs + actions),
                (1,),
                (),
            )
        module = ActorCritic((inputs + actions,), Parts(critic=critic))
        critics.append(
            as_network(module, {"value": 1}, scaler.with_actions if scaler else None, backends)
        )
    hidden = actor.sizes[-2] if isinstance(actor, Mlp) else width
    module = ActorCritic(
        input_shape,
        Parts(own.encoder, actor),
        **spread_arguments(distribution, hidden, settings, backends),
    )
    return as_network(
        module,
        dict.fromkeys(distribution.heads, actions),
        scaler.scaling if scaler else None,
        backends,
    ), critics
