"""From settings and a caller's own modules to an actor, and critics of observation and action."""

import torch
from torch import Tensor, nn

from fastrl._errors import FastRLError
from fastrl._nets.base import Network, copied
from fastrl._nets.inputs import Inputs
from fastrl._nets.modules import ActorCritic, Mlp, Parts, given_to
from fastrl._nets.workshop import POLICY_GAIN, VALUE_GAIN, Stream, Workshop
from fastrl._seeds import Purpose, stream_key


class _ActionValue(nn.Module):
    """Splits rows into observations and actions, for an encoder or a caller's critic.

    Without `inputs`, the observations are a vector.
    """

    def __init__(
        self, inputs: Inputs | None, actions: int, encoder: nn.Module | None, head: nn.Module
    ) -> None:
        super().__init__()
        self._inputs, self._actions, self.encoder, self.head = inputs, actions, encoder, head

    def forward(self, rows: Tensor) -> Tensor:
        features, actions = rows[:, : -self._actions].clone(), rows[:, -self._actions :]
        if (inputs := self._inputs) is not None:
            features = features.unflatten(1, inputs.shape)
        if self.encoder is not None:
            features, inputs = self.encoder(given_to(self.encoder, features, inputs)), None
        given = [given_to(self.head, features, inputs), actions.clone()]
        if isinstance(self.head, Mlp):
            width = self.head.sizes[0] - self._actions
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
                stream_key(seed, Purpose.WEIGHTS, Stream.FIRST_Q_CRITIC + index)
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


def build_q_networks(shop: Workshop, own: Parts, count: int) -> tuple[Network, list[Network]]:
    """Each of the `count` critics gets its own copy of an encoder, unless they are central."""
    actions, view = shop.distribution.size, shop.critic_view
    encoder, features = shop.encoder(own.encoder)
    actor, width = own.actor, features[0].numel()
    if actor is None:
        actor = shop.mlp(Stream.ACTOR, (width, *shop.settings.net_arch, actions), POLICY_GAIN)
    else:
        shop.probe("actor", actor, features, (actions,), raw=encoder is None)

    if own.critic is None:
        streams = range(Stream.FIRST_Q_CRITIC, Stream.FIRST_Q_CRITIC + count)
        sizes = (view.size if shop.is_central else width + actions, *shop.critic_arch, 1)
        heads: list[nn.Module] = [shop.mlp(stream, sizes, VALUE_GAIN) for stream in streams]
    else:
        heads = _own_critics(own.critic, count, shop.settings.seed)
    trained = [
        p for part in (encoder, actor, *heads) if part is not None for p in part.parameters()
    ]
    if len(set(trained)) < len(trained):
        raise FastRLError(
            "the actor and the critics have an optimiser each, and cannot share parameters"
        )

    critics = []
    inputs, shared = (None, None) if shop.is_central else (shop.inputs, encoder)
    for critic in heads:
        if shared is not None or own.critic is not None:
            twin = None if shared is None else copied(shared, "the encoder")
            critic = _ActionValue(inputs, actions, twin, critic)
            name = "critic, called with observations and actions,"
            shop.probe(name, critic, shop.zeros(view.size), (1,), (), raw=False)
        module = ActorCritic(view.size, Parts(critic=critic))
        critics.append(shop.network(module, {"value": 1}, view))
    spread = shop.spread_arguments(actor.sizes[-2] if isinstance(actor, Mlp) else width)
    module = ActorCritic(shop.inputs, Parts(encoder, actor), **spread)
    return shop.network(module, shop.distribution.head_sizes, shop.actor_view), critics
