"""Builds the actor and the Q-functions of DDPG, TD3, SAC and TQC."""

import torch
from torch import Tensor, nn

from fastrl._models.backend import NetworkDesign
from fastrl._models.inputs import ObsStructure
from fastrl._models.modules.actor_critic import (
    ActorCritic,
    CustomModules,
    given_to,
)
from fastrl._models.modules.mlp import Mlp
from fastrl._models.networks.base import Network, copied
from fastrl._models.networks.builder import (
    POLICY_GAIN,
    VALUE_GAIN,
    InitSeed,
    NetworkBuilder,
    actor_output_sizes,
)
from fastrl._utils.errors import FastRLError
from fastrl._utils.seeding import RngStream, stream_key


class _ActionValue(nn.Module):
    """A Q-function that splits its inputs into observations and actions, for an encoder or for a
    user's critic. Without `inputs`, the observations are a plain vector.
    """

    def __init__(
        self, inputs: ObsStructure | None, actions: int, encoder: nn.Module | None, head: nn.Module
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


def _custom_critics(given: nn.Module, count: int, seed: int) -> list[nn.Module]:
    """Critics that start alike would stay alike, so each copy of the user's gets new weights."""
    if isinstance(given, nn.ModuleList):
        if len(given) != count:
            raise FastRLError(f"critic is a list of {len(given)} modules, but n_critics is {count}")
        return list(given)
    critics = [given]
    for index in range(1, count):
        duplicate = copied(given, "the critic").cpu()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(
                stream_key(seed, RngStream.WEIGHTS, InitSeed.FIRST_Q_CRITIC + index)
            )
            for part in duplicate.modules():
                is_trained = any(p.requires_grad for p in part.parameters(recurse=False))
                if is_trained and callable(reset := getattr(part, "reset_parameters", None)):
                    reset()
        if all(
            a.equal(b.cpu())
            for a, b in zip(duplicate.parameters(), given.parameters(), strict=True)
        ):
            raise FastRLError(
                f"the critic has no reset_parameters to make its copies differ: pass a"
                f" torch.nn.ModuleList of {count} critics"
            )
        critics.append(duplicate)
    return critics


def build_q_networks(
    builder: NetworkBuilder, custom: CustomModules, count: int, outputs: int
) -> tuple[Network, list[Network]]:
    """Returns the actor, and `count` Q-functions with that many `outputs` each.

    Each Q-function copies the encoder, unless it is central.
    """
    actions, input_spec = builder.distribution.size, builder.critic_spec
    encoder, features = builder.encoder(custom.encoder)
    actor, width = custom.actor, features[0].numel()
    if actor is None:
        actor = builder.mlp(
            InitSeed.ACTOR, (width, *builder.settings.net_arch, actions), POLICY_GAIN
        )
    else:
        builder.probe("actor", actor, features, (actions,), raw=encoder is None)

    if custom.critic is None:
        streams = range(InitSeed.FIRST_Q_CRITIC, InitSeed.FIRST_Q_CRITIC + count)
        sizes = (
            input_spec.size if builder.is_central else width + actions,
            *builder.critic_arch,
            outputs,
        )
        heads: list[nn.Module] = [
            builder.mlp(init_seed, sizes, VALUE_GAIN) for init_seed in streams
        ]
    else:
        heads = _custom_critics(custom.critic, count, builder.settings.seed)
    trained = [
        p for part in (encoder, actor, *heads) if part is not None for p in part.parameters()
    ]
    if len(set(trained)) < len(trained):
        raise FastRLError(
            "the actor and the critics have an optimiser each, and cannot share parameters"
        )

    critics = []
    inputs, shared = (None, None) if builder.is_central else (builder.inputs, encoder)
    for critic in heads:
        if shared is not None or custom.critic is not None:
            duplicate = None if shared is None else copied(shared, "the encoder")
            critic = _ActionValue(inputs, actions, duplicate, critic)
            name = "critic, called with observations and actions,"
            shapes = [(1,), ()] if outputs == 1 else [(outputs,)]
            builder.probe(name, critic, builder.zeros(input_spec.size), *shapes, raw=False)
        module = ActorCritic(input_spec.size, CustomModules(critic=critic), value_size=outputs)
        critics.append(NetworkDesign(module, {"value": outputs}, input_spec))
    hidden = actor.sizes[-2] if isinstance(actor, Mlp) else width
    log_std = builder.log_std_arguments(hidden, is_for_sac=True)
    module = ActorCritic(builder.inputs, CustomModules(encoder, actor), **log_std)
    design = NetworkDesign(module, actor_output_sizes(builder, log_std), builder.actor_spec)
    actor_network, *critic_networks = builder.backend.networks(design, *critics)
    return actor_network, critic_networks
