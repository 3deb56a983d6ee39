"""Builds actors and critics from the settings and from the user's own modules."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrl._config.base import AgentSettings
from fastrl._envs.spaces.input_layout import InputLayout
from fastrl._envs.spaces.step_codec import width
from fastrl._models.backend import Backend, NetworkDesign
from fastrl._models.distributions import Distribution
from fastrl._models.inputs import InputSpec, ObsStructure
from fastrl._models.modules.actor_critic import (
    ACTOR_HIDDEN_STATE,
    CRITIC_HIDDEN_STATE,
    ActorCritic,
    CustomModules,
    given_to,
)
from fastrl._models.modules.cnn import Cnn
from fastrl._models.modules.mlp import BLOCK_EXPANSION, Mlp
from fastrl._models.modules.recurrent import Recurrent
from fastrl._models.modules.sde import SAC_MEAN_LIMIT, SDE_FEATURES, SdeLogStd
from fastrl._models.networks.base import Network, copied
from fastrl._utils.errors import FastRLError
from fastrl._utils.resources import require_memory
from fastrl._utils.seeding import RngStream, stream_key

# A small last layer starts the policy near uniform, whatever it observes.
POLICY_GAIN = 0.01
VALUE_GAIN = 1.0
_PROBE_ROWS = 2
# This covers the weights, the gradients, Adam's moments, and the float64 copies that initialisation
# makes.
_BYTES_PER_PARAMETER = 48
_TILE_BYTES_PER_UNIT = 1024


class InitSeed:
    """Each module draws its weights from its own stream. Changing a number changes every seed's."""

    TRUNK, ACTOR, CRITIC, LOG_STD, AUXILIARY, CNN, ACTOR_RNN, CRITIC_RNN = range(8)
    FIRST_Q_CRITIC = 16


@dataclass(frozen=True)
class NetworkBuilder:
    """Makes the modules of a policy's networks, and checks those that the user gives."""

    layout: InputLayout
    distribution: Distribution
    actor_spec: InputSpec
    critic_spec: InputSpec
    settings: AgentSettings
    backend: Backend

    @cached_property
    def inputs(self) -> ObsStructure:
        return ObsStructure(self.layout.codec.observations, self.layout.frame_stack)

    @property
    def is_central(self) -> bool:
        return self.layout.codec.task_spec.state_space is not None

    @property
    def critic_arch(self) -> tuple[int, ...]:
        s = self.settings
        return s.net_arch if s.critic_net_arch is None else s.critic_net_arch

    def _rng(self, init_seed: int) -> np.random.Generator:
        return np.random.default_rng(stream_key(self.settings.seed, RngStream.WEIGHTS, init_seed))

    def mlp(self, init_seed: int, sizes: Sequence[int], head_gain: float | None) -> Mlp:
        s, parameters = self.settings, sum((n + 1) * m for n, m in pairwise(sizes))
        hidden = sizes[1:] if head_gain is None else sizes[1:-1]
        block_units = s.residual_blocks * BLOCK_EXPANSION * hidden[-1] if hidden else 0
        parameters += 2 * block_units * hidden[-1] if hidden else 0
        tiles = _TILE_BYTES_PER_UNIT * self.backend.threads * (sum(sizes) + 2 * block_units)
        require_memory(
            _BYTES_PER_PARAMETER * parameters + tiles,
            f"a network of {parameters:,} parameters (net_arch)",
        )
        return Mlp(
            sizes,
            s.activation,
            head_gain,
            self._rng(init_seed),
            orthogonal=s.ortho_init,
            layer_norm=s.layer_norm,
            residual_blocks=s.residual_blocks,
        )

    def rnn(self, init_seed: int, inputs: int, **options: Any) -> Recurrent:
        s, spec = self.settings, self.settings.network_spec
        assert spec.rnn is not None
        size = spec.rnn_size
        require_memory(4 * _BYTES_PER_PARAMETER * size * (inputs + size), f"rnn_size {size:,}")
        rng = self._rng(init_seed)
        return Recurrent(spec.rnn, inputs, size, rng, orthogonal=s.ortho_init, **options)

    def encoder(self, custom: nn.Module | None) -> tuple[nn.Module | None, Tensor]:
        """Returns the user's encoder, the CNN or None, and an example of the features after it."""
        if self.layout.codec.task_spec.cnn:
            custom = Cnn(self.inputs, self._rng(InitSeed.CNN), orthogonal=self.settings.ortho_init)
        example = self.zeros(*self.inputs.shape)
        return custom, example if custom is None else self.probe(
            "encoder", custom, example, raw=True
        )

    def log_std_arguments(self, hidden: int, *, is_for_sac: bool = False) -> dict[str, Any]:
        """Returns the arguments of `ActorCritic` that give a Gaussian policy its `log_std`."""
        if "log_std" not in self.distribution.heads:
            return {}
        dims, mode = self.distribution.dims, self.settings.network_spec.std_mode
        if sde := self.settings.network_spec.sde:
            log_std = SdeLogStd(
                hidden,
                dims,
                self.settings.log_std_init,
                use_expln=sde.use_expln,
                learns_features=is_for_sac,
            )
            return {"log_std_head": log_std, "mean_limit": SAC_MEAN_LIMIT if is_for_sac else None}
        start = torch.full((dims,), self.settings.log_std_init, dtype=torch.float32)
        if mode != "state_dependent":
            return {"log_std": nn.Parameter(start, requires_grad=mode == "learned")}
        head = self.mlp(InitSeed.LOG_STD, (hidden, dims), POLICY_GAIN)
        head.layers[0].load_state_dict({"weight": torch.zeros(dims, hidden), "bias": start})
        return {"log_std_head": head}

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(_PROBE_ROWS, *shape, dtype=torch.float32, device=self.backend.device)

    def probe(
        self, name: str, module: nn.Module, example: Tensor, *row_shapes: tuple[int, ...], raw: bool
    ) -> Tensor:
        """Runs a user's module once, so that a wrong shape is reported when the agent is made.

        `raw` says that the example stands for the observation itself, and not for features of it.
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
                f"for {_PROBE_ROWS} samples the {name} must return shape {list(allowed[0])},"
                f" not {list(output.shape)}"
            )
        return output


def _shapes(given: Any) -> Any:
    if isinstance(given, dict):
        return {key: _shapes(part) for key, part in given.items()}
    return tuple(map(_shapes, given)) if isinstance(given, tuple) else list(given.shape)


def build_networks(
    builder: NetworkBuilder, custom: CustomModules, values: int
) -> tuple[Network, Network | None]:
    """Returns the actor, and a critic with that many `values` as outputs.

    The two are one network unless they have separate optimisers. A linear baseline is no network,
    so with one the critic is None.
    """
    spec = builder.settings.network_spec
    if custom.critic is not None and spec.linear_baseline:
        raise FastRLError(
            "baseline linear takes the place of a critic, so it cannot go with critic="
        )
    encoder, features, has_trunk = _encoder(builder, custom)
    actor, extras = _actor(builder, custom, encoder, features, values, has_trunk=has_trunk)
    heads = actor_output_sizes(builder, extras)
    critic_heads = {"value": values} | _hidden_state_sizes(builder.critic_spec, CRITIC_HIDDEN_STATE)
    arch = () if has_trunk else builder.critic_arch

    if not spec.separate_critic:
        critic, rnn = _critic(builder, custom.critic, features, arch, values, raw=encoder is None)
        module = ActorCritic(
            builder.inputs,
            CustomModules(encoder, actor, critic),
            **extras,
            critic_rnn=rnn,
            value_size=values,
        )
        (both,) = builder.backend.networks(
            NetworkDesign(module, heads | critic_heads, builder.actor_spec)
        )
        return both, both
    heads |= {"value": values} if spec.auxiliary_head else {}
    module = ActorCritic(builder.inputs, CustomModules(encoder, actor), **extras)
    design = NetworkDesign(module, heads, builder.actor_spec)
    if spec.linear_baseline:
        return builder.backend.networks(design)[0], None
    separate = _separate_critic(builder, custom, CustomModules(encoder, actor), features, values)
    actor_network, critic_network = builder.backend.networks(
        design, NetworkDesign(separate, critic_heads, builder.critic_spec)
    )
    return actor_network, critic_network


def actor_output_sizes(builder: NetworkBuilder, extras: dict[str, Any]) -> dict[str, int]:
    """`extras` are the arguments of `ActorCritic` that go with the actor."""
    sizes = builder.distribution.head_sizes
    if isinstance(head := extras.get("log_std_head"), SdeLogStd):
        sizes[SDE_FEATURES] = len(head.log_std)
    return sizes | _hidden_state_sizes(builder.actor_spec, ACTOR_HIDDEN_STATE)


def _hidden_state_sizes(input_spec: InputSpec, name: str) -> dict[str, int]:
    return {name: width(input_spec.hidden_states[name])} if name in input_spec.hidden_states else {}


def _encoder(
    builder: NetworkBuilder, custom: CustomModules
) -> tuple[nn.Module | None, Tensor, bool]:
    """Returns the encoder, an example of its features, and whether it holds the hidden layers."""
    s = builder.settings
    if custom.present() and s.shared_trunk:
        raise FastRLError("shared_trunk shapes the built-in networks only: pass an encoder instead")
    encoder, features = builder.encoder(custom.encoder)
    if not (s.shared_trunk and s.net_arch):
        return encoder, features, False
    trunk = builder.mlp(InitSeed.TRUNK, (features[0].numel(), *s.net_arch), None)
    whole = trunk if encoder is None else nn.Sequential(encoder, trunk)
    return whole, builder.zeros(s.net_arch[-1]), True


def _actor(
    builder: NetworkBuilder,
    custom: CustomModules,
    encoder: nn.Module | None,
    features: Tensor,
    values: int,
    *,
    has_trunk: bool,
) -> tuple[nn.Module, dict[str, Any]]:
    """Returns the actor, and the arguments of `ActorCritic` that go with it."""
    s, size, is_raw = builder.settings, builder.distribution.size, encoder is None
    extras: dict[str, Any] = {}
    if ACTOR_HIDDEN_STATE in builder.actor_spec.hidden_states:
        extras["actor_rnn"] = builder.rnn(InitSeed.ACTOR_RNN, features[0].numel())
        features, is_raw = builder.zeros(s.network_spec.rnn_size), False
    actor, hidden = custom.actor, features[0].numel()
    if actor is None:
        arch = () if has_trunk else s.net_arch
        actor = builder.mlp(InitSeed.ACTOR, (hidden, *arch, size), POLICY_GAIN)
    else:
        builder.probe("actor", actor, features, (size,), raw=is_raw)
    hidden = actor.sizes[-2] if isinstance(actor, Mlp) else hidden
    extras |= builder.log_std_arguments(hidden)
    if s.network_spec.auxiliary_head:
        if is_raw and (custom.actor is not None or not s.net_arch):
            raise FastRLError(
                "the auxiliary head trains features that the actor reads, so it needs the built-in"
                " actor with a hidden layer, or an encoder"
            )
        extras["aux_critic"] = builder.mlp(InitSeed.AUXILIARY, (hidden, values), VALUE_GAIN)
    return actor, extras


def _critic(
    builder: NetworkBuilder,
    custom: nn.Module | None,
    features: Tensor,
    arch: tuple[int, ...],
    values: int,
    *,
    raw: bool,
    encoder: nn.Module | None = None,
    passing: int = 0,
) -> tuple[nn.Module, Any]:
    """Returns the critic, and its recurrent layer if it has one. An `encoder` comes before both."""
    rnn = None
    if CRITIC_HIDDEN_STATE in builder.critic_spec.hidden_states:
        inputs = features[0].numel() - passing
        rnn = builder.rnn(InitSeed.CRITIC_RNN, inputs, encoder=encoder, passing=passing)
        features, raw, encoder = builder.zeros(rnn.size + passing), False, None
    if custom is None:
        custom = builder.mlp(InitSeed.CRITIC, (features[0].numel(), *arch, values), VALUE_GAIN)
    else:
        builder.probe(
            "critic", custom, features, (values,), *([()] if values == 1 else []), raw=raw
        )
    return custom if encoder is None else nn.Sequential(encoder, custom), rnn


def _separate_critic(
    builder: NetworkBuilder,
    custom: CustomModules,
    acting: CustomModules,
    features: Tensor,
    values: int,
) -> ActorCritic:
    """Builds the critic as a network of its own, with a copy of any encoder."""
    encoder = None if builder.is_central else acting.encoder
    of_actor = {p for part in acting.present().values() for p in part.parameters()}
    is_refused = (
        encoder is not None
        and encoder is custom.encoder
        and not builder.settings.network_spec.copies_encoder
    )
    if is_refused or (custom.critic is not None and of_actor & set(custom.critic.parameters())):
        raise FastRLError("an actor and a critic with separate optimisers cannot share parameters")
    critic, rnn = _critic(
        builder,
        custom.critic,
        builder.zeros(builder.critic_spec.size) if builder.is_central else features,
        builder.critic_arch,
        values,
        raw=encoder is None and not builder.is_central,
        encoder=None if encoder is None else copied(encoder, "the encoder"),
        passing=width(builder.layout.other_actions),
    )
    inputs = builder.critic_spec.size if builder.is_central else builder.inputs
    return ActorCritic(inputs, CustomModules(critic=critic), critic_rnn=rnn, value_size=values)
