"""Builds actors and critics from the settings and from the user's own modules."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrl._config.base import AgentSettings
from fastrl._envs.spaces.step_codec import width
from fastrl._envs.spaces.task_spec import Traits
from fastrl._models.backend import Backend
from fastrl._models.distributions import Distribution
from fastrl._models.inputs import Inputs, View
from fastrl._models.modules.actor_critic import (
    ACTOR_MEMORY,
    CRITIC_MEMORY,
    ActorCritic,
    Mlp,
    Parts,
    given_to,
)
from fastrl._models.modules.cnn import Cnn
from fastrl._models.modules.recurrent import Recurrent
from fastrl._models.networks.base import Network, copied
from fastrl._utils.errors import FastRLError
from fastrl._utils.resources import require_memory
from fastrl._utils.seeding import Purpose, stream_key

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
    backend: Backend

    @property
    def is_central(self) -> bool:
        return self.traits.state_space is not None

    @property
    def critic_arch(self) -> tuple[int, ...]:
        s = self.settings
        return s.net_arch if s.critic_net_arch is None else s.critic_net_arch

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng(stream_key(self.settings.seed, Purpose.WEIGHTS, stream))

    def mlp(self, stream: int, sizes: Sequence[int], head_gain: float | None) -> Mlp:
        s, parameters = self.settings, sum((n + 1) * m for n, m in pairwise(sizes))
        tiles = _TILE_BYTES_PER_UNIT * self.backend.threads * sum(sizes)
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
        return torch.zeros(_PROBE_ROWS, *shape, dtype=torch.float32, device=self.backend.device)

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
        both = shop.backend.network(module, heads | critic_heads, shop.actor_view)
        return both, both
    heads |= {"value": values} if layout.auxiliary_head else {}
    apart = None
    if not layout.linear_baseline:
        apart = _critic_apart(shop, own, Parts(encoder, actor), features, values, other_actions)
    return (
        shop.backend.network(
            ActorCritic(shop.inputs, Parts(encoder, actor), **extras), heads, shop.actor_view
        ),
        None if apart is None else shop.backend.network(apart, critic_heads, shop.critic_view),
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
        critics.append(shop.backend.network(module, {"value": 1}, view))
    spread = shop.spread_arguments(actor.sizes[-2] if isinstance(actor, Mlp) else width)
    module = ActorCritic(shop.inputs, Parts(encoder, actor), **spread)
    return shop.backend.network(module, shop.distribution.head_sizes, shop.actor_view), critics
