"""The torch modules that give a network its shape and its weights' names."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fastrl._models.inputs import ObsStructure, RnnState
from fastrl._models.modules.cnn import Cnn
from fastrl._models.modules.mlp import Mlp
from fastrl._models.modules.recurrent import Recurrent
from fastrl._models.modules.sde import SDE_FEATURES, SdeLogStd
from fastrl._utils.errors import FastRLError

ACTOR_HIDDEN_STATE, CRITIC_HIDDEN_STATE = "actor_memory", "critic_memory"
NO_RNN_STATE = RnnState({})


@dataclass(frozen=True)
class CustomModules:
    """The modules of a network. `encoder` feeds both `actor` and `critic`.

    As a user's arguments, None asks for the built-in module. In an `ActorCritic`, None is absent.
    """

    encoder: nn.Module | None = None
    actor: nn.Module | None = None
    critic: nn.Module | None = None

    def __post_init__(self) -> None:
        for name, part in self.present().items():
            if not isinstance(part, nn.Module):
                raise FastRLError(f"{name} must be a torch.nn.Module instance, not {part!r}")

    def present(self) -> dict[str, nn.Module]:
        return {name: part for name, part in vars(self).items() if part is not None}

    def count_native_weights(self) -> int | None:
        """None if any weight is on a GPU, or in a kind of layer that the native network lacks."""
        count = 0
        for layer in nn.ModuleDict(self.present()).modules():
            for weights in layer.parameters(recurse=False):
                if not weights.is_cpu or type(layer) not in (nn.Linear, nn.LayerNorm):
                    return None
                count += weights.numel()
        return count


def _reads_flat(part: nn.Module | None) -> bool:
    if isinstance(part, Recurrent):
        return part.encoder is None or _reads_flat(part.encoder)
    if isinstance(part, nn.Sequential) and len(part):
        return _reads_flat(part[0])
    return isinstance(part, Mlp | Cnn)


def given_to(part: nn.Module, features: Tensor, inputs: ObsStructure | None) -> Any:
    """Returns the argument for `part`. A user's module gets a Dict or Tuple observation in that
    form. `inputs` is None once the features are no longer the observation.
    """
    if inputs is None or inputs.codec.is_bare or _reads_flat(part):
        return features
    return inputs.structured(features)


class ActorCritic(nn.Module):
    """Maps inputs to the heads `policy`, `log_std` and `value`, and to the next hidden states.

    Each output is [samples, size]. A recurrent layer sits between the encoder and its actor or
    critic. The extra heads read a built-in actor's last hidden layer, or else whatever the actor
    reads. With gSDE, those features are an output too.
    """

    def __init__(
        self,
        inputs: ObsStructure | int,
        parts: CustomModules,
        *,
        log_std: nn.Parameter | None = None,
        log_std_head: Mlp | SdeLogStd | None = None,
        aux_critic: Mlp | None = None,
        actor_rnn: Recurrent | None = None,
        critic_rnn: Recurrent | None = None,
        value_size: int = 1,
        mean_limit: float | None = None,
    ) -> None:
        super().__init__()
        self._inputs = None if isinstance(inputs, int) else inputs
        self.input_shape = (inputs,) if isinstance(inputs, int) else inputs.shape
        self.log_std, self._value_size = log_std, value_size
        self._mean_limit = mean_limit
        self.encoder, self.actor, self.critic = parts.encoder, parts.actor, parts.critic
        self.log_std_head, self.aux_critic = log_std_head, aux_critic
        self.actor_rnn, self.critic_rnn = actor_rnn, critic_rnn

    def extra_heads(self) -> dict[str, Callable[[Tensor], Tensor]]:
        layers: dict[str, Any] = {"log_std": self.log_std_head, "value": self.aux_critic}
        if isinstance(self.log_std_head, SdeLogStd):
            layers[SDE_FEATURES] = lambda features: features.flatten(1)
        return {head: layer for head, layer in layers.items() if layer is not None}

    def forward(
        self, rows: Tensor, heads: Collection[str], rnn_state: RnnState = NO_RNN_STATE
    ) -> dict[str, Tensor]:
        features, inputs = rows.unflatten(1, self.input_shape), self._inputs
        if self.encoder is not None:
            features, inputs = self.encoder(given_to(self.encoder, features, inputs)), None
        outputs: dict[str, Tensor] = {}

        def after_rnn(rnn: Recurrent | None, name: str) -> tuple[Tensor, ObsStructure | None]:
            if rnn is None:
                return features, inputs
            found, hidden_state = rnn(
                given_to(rnn, features, inputs),
                rnn_state.hidden_states[name],
                rnn_state.sequence_mask,
            )
            outputs.update({name: hidden_state} if name in heads else {})
            return found, None

        extras = {head: layer for head, layer in self.extra_heads().items() if head in heads}
        if self.actor is not None and (extras or "policy" in heads or ACTOR_HIDDEN_STATE in heads):
            features_and_inputs = after_rnn(self.actor_rnn, ACTOR_HIDDEN_STATE)
            outputs |= _actor_outputs(
                self.actor, *features_and_inputs, dict(extras), with_policy="policy" in heads
            )
        if "policy" in outputs and (limit := self._mean_limit) is not None:
            outputs["policy"] = nn.functional.hardtanh(outputs["policy"], -limit, limit)
        if "log_std" in heads and self.log_std is not None:
            outputs["log_std"] = self.log_std.expand(rows.shape[0], -1)
        if self.critic is not None and ("value" in heads or CRITIC_HIDDEN_STATE in heads):
            features_and_inputs = after_rnn(self.critic_rnn, CRITIC_HIDDEN_STATE)
            if "value" in heads:
                values = self.critic(given_to(self.critic, *features_and_inputs))
                outputs["value"] = values.reshape(-1, self._value_size)
        return outputs


def _actor_outputs(
    actor: nn.Module,
    features: Tensor,
    inputs: ObsStructure | None,
    extras: dict[str, Callable[[Tensor], Tensor]],
    *,
    with_policy: bool,
) -> dict[str, Tensor]:
    if extras and isinstance(actor, Mlp):
        hidden = actor.hidden(features)
        extras |= {"policy": actor.layers[-1]} if with_policy else {}
        return {head: layer(hidden) for head, layer in extras.items()}
    # The extra heads get a copy, since a user's actor may work in place.
    outputs = {head: layer(features.clone()) for head, layer in extras.items()}
    return outputs | ({"policy": actor(given_to(actor, features, inputs))} if with_policy else {})
