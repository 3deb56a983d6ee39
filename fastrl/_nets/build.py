"""From settings and a caller's own modules to an actor and a critic."""

from typing import Any

from torch import Tensor, nn

from fastrl._errors import FastRLError
from fastrl._nets.base import Network, copied
from fastrl._nets.modules import ACTOR_MEMORY, CRITIC_MEMORY, ActorCritic, Mlp, Parts
from fastrl._nets.view import View
from fastrl._nets.workshop import POLICY_GAIN, VALUE_GAIN, Stream, Workshop
from fastrl._spaces.signals import width


def build_networks(
    shop: Workshop, own: Parts, other_actions: int
) -> tuple[Network, Network | None]:
    """The actor and the critic, which are one network unless they have separate optimisers.

    A linear baseline is no network, so then there is no critic here. A central critic's inputs end
    in that many `other_actions`.
    """
    layout, distribution = shop.settings.layout, shop.distribution
    if own.critic is not None and layout.linear_baseline:
        raise FastRLError(
            "baseline linear takes the place of a critic, so it cannot go with critic="
        )
    values = distribution.size if layout.action_values else shop.traits.rewards
    encoder, features, has_trunk = _encoder(shop, own)
    actor, extras = _actor(shop, own, encoder, features, values, has_trunk=has_trunk)
    heads = distribution.head_sizes | _memory_sizes(shop.actor_view, ACTOR_MEMORY)
    critic_heads = {"value": values} | _memory_sizes(shop.critic_view, CRITIC_MEMORY)
    arch = () if has_trunk else shop.critic_arch

    if not layout.separate_critic:
        critic, rnn = _critic(shop, own.critic, features, arch, values, raw=encoder is None)
        module = ActorCritic(
            shop.inputs, Parts(encoder, actor, critic), **extras, critic_rnn=rnn, value_size=values
        )
        both = shop.network(module, heads | critic_heads, shop.actor_view)
        return both, both
    heads |= {"value": values} if layout.auxiliary_head else {}
    apart = None
    if not layout.linear_baseline:
        apart = _critic_apart(shop, own, Parts(encoder, actor), features, values, other_actions)
    return (
        shop.network(
            ActorCritic(shop.inputs, Parts(encoder, actor), **extras), heads, shop.actor_view
        ),
        None if apart is None else shop.network(apart, critic_heads, shop.critic_view),
    )


def _memory_sizes(view: View, name: str) -> dict[str, int]:
    return {name: width(view.memories[name])} if name in view.memories else {}


def _encoder(shop: Workshop, own: Parts) -> tuple[nn.Module | None, Tensor, bool]:
    """With an example of its features, and whether it holds the hidden layers."""
    s = shop.settings
    if own.present() and s.shared_trunk:
        raise FastRLError("shared_trunk shapes the built-in networks only: pass an encoder instead")
    encoder, features = shop.encoder(own.encoder)
    if not (s.shared_trunk and s.net_arch):
        return encoder, features, False
    trunk = shop.mlp(Stream.TRUNK, (features[0].numel(), *s.net_arch), None)
    whole = trunk if encoder is None else nn.Sequential(encoder, trunk)
    return whole, shop.zeros(s.net_arch[-1]), True


def _actor(
    shop: Workshop,
    own: Parts,
    encoder: nn.Module | None,
    features: Tensor,
    values: int,
    *,
    has_trunk: bool,
) -> tuple[nn.Module, dict[str, Any]]:
    """With the arguments of ActorCritic that go with it."""
    s, size, is_raw = shop.settings, shop.distribution.size, encoder is None
    extras: dict[str, Any] = {}
    if ACTOR_MEMORY in shop.actor_view.memories:
        extras["actor_rnn"] = shop.rnn(Stream.ACTOR_RNN, features[0].numel())
        features, is_raw = shop.zeros(s.layout.rnn_size), False
    actor, hidden = own.actor, features[0].numel()
    if actor is None:
        arch = () if has_trunk else s.net_arch
        actor = shop.mlp(Stream.ACTOR, (hidden, *arch, size), POLICY_GAIN)
    else:
        shop.probe("actor", actor, features, (size,), raw=is_raw)
    hidden = actor.sizes[-2] if isinstance(actor, Mlp) else hidden
    extras |= shop.spread_arguments(hidden)
    if s.layout.auxiliary_head:
        if is_raw and (own.actor is not None or not s.net_arch):
            raise FastRLError(
                "the auxiliary head trains features that the actor reads, so it needs the built-in"
                " actor with a hidden layer, or an encoder"
            )
        extras["aux_critic"] = shop.mlp(Stream.AUXILIARY, (hidden, values), VALUE_GAIN)
    return actor, extras


def _critic(
    shop: Workshop,
    own: nn.Module | None,
    features: Tensor,
    arch: tuple[int, ...],
    values: int,
    *,
    raw: bool,
    encoder: nn.Module | None = None,
    passing: int = 0,
) -> tuple[nn.Module, Any]:
    """With its recurrent layer, if any. An `encoder` of its own goes before both."""
    rnn = None
    if CRITIC_MEMORY in shop.critic_view.memories:
        inputs = features[0].numel() - passing
        rnn = shop.rnn(Stream.CRITIC_RNN, inputs, encoder=encoder, passing=passing)
        features, raw, encoder = shop.zeros(rnn.size + passing), False, None
    if own is None:
        own = shop.mlp(Stream.CRITIC, (features[0].numel(), *arch, values), VALUE_GAIN)
    else:
        shop.probe("critic", own, features, (values,), *[()] * (values == 1), raw=raw)
    return own if encoder is None else nn.Sequential(encoder, own), rnn


def _critic_apart(
    shop: Workshop, own: Parts, acting: Parts, features: Tensor, values: int, other_actions: int
) -> ActorCritic:
    """As a network of its own. Where sharing is no option, it gets its own encoder."""
    encoder = None if shop.is_central else acting.encoder
    of_actor = {p for part in acting.present().values() for p in part.parameters()}
    is_refused = (
        encoder is not None and encoder is own.encoder and not shop.settings.layout.copies_encoder
    )
    if is_refused or (own.critic is not None and of_actor & set(own.critic.parameters())):
        raise FastRLError("an actor and a critic with separate optimisers cannot share parameters")
    critic, rnn = _critic(
        shop,
        own.critic,
        shop.zeros(shop.critic_view.size) if shop.is_central else features,
        shop.critic_arch,
        values,
        raw=encoder is None and not shop.is_central,
        encoder=None if encoder is None else copied(encoder, "the encoder"),
        passing=other_actions,
    )
    inputs = shop.critic_view.size if shop.is_central else shop.inputs
    return ActorCritic(inputs, Parts(critic=critic), critic_rnn=rnn, value_size=values)
