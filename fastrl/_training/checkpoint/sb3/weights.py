"""Rewrites a saved model's tensors as those of an agent that computes the same functions."""

from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from fastrl._envs.spaces.step_codec import width
from fastrl._envs.spaces.trees import leaves
from fastrl._models.policy import critic_prefix
from fastrl._training.checkpoint.sb3.extractor import WRAPPED, WrappedExtractor
from fastrl._training.checkpoint.sb3.inputs import feature_columns, is_sb3_image
from fastrl._training.checkpoint.sb3.networks import CNN_FEATURES, Networks, Stream
from fastrl._training.internals import AgentInternals
from fastrl._utils.errors import FastRLError
from fastrl._utils.state_dict import under_prefix, with_prefix

Tensors = dict[str, Tensor]
Layer = tuple[Tensor, Tensor]
"""A weight and a bias."""
_CONVOLUTIONS, _DENSE_AFTER_THEM = (0, 2, 4), 7
_LSTM_TENSORS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_PIXEL_RANGE = 255


class Conversion:
    """`tensors` have the model's names. They are its weights, or something shaped like them."""

    def __init__(
        self, networks: Networks, agent: AgentInternals, tensors: Mapping[str, Tensor]
    ) -> None:
        self._networks, self._agent, self._tensors = networks, agent, tensors
        self._encoder = agent.custom_modules.encoder
        self._normalizes_images = networks.model.policy_kwargs.get("normalize_images", True)
        self.read: set[str] = set()
        self.only_moves = True
        """Whether every number stays as it is, so that an optimiser's moments convert alike."""
        try:
            self.result = self._on_policy() if networks.is_on_policy else self._off_policy()
        except RuntimeError as error:
            raise FastRLError(f"the shapes of its weights do not fit together: {error}") from None

    def _take(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise FastRLError(f"it lacks the weights {name}")
        self.read.add(name)
        return self._tensors[name].detach().float()

    def _layer(self, name: str) -> Layer:
        return self._take(f"{name}.weight"), self._take(f"{name}.bias")

    def _extractor(self, prefix: str) -> Tensors:
        """The tensors of fastrl's CNN, or of the user's encoder."""
        if (encoder := self._encoder) is not None:
            own = under_prefix(prefix, self._tensors)
            self.read |= with_prefix(prefix, own).keys()
            if isinstance(encoder, WrappedExtractor):
                return with_prefix(WRAPPED, own) | {"pixel_range": encoder.pixel_range}
            return own
        found: Tensors = {}
        for index, image in enumerate(self._agent.policy.layout.codec.observations.images):
            cnn = prefix + self._networks.towers[image.path]
            layers = {place: self._layer(f"{cnn}cnn.{place}") for place in _CONVOLUTIONS}
            if not self._normalizes_images:  # fastrl's CNN always divides its pixels.
                layers[0], self.only_moves = (layers[0][0] * _PIXEL_RANGE, layers[0][1]), False
            # A unit with no weights gives 0 and gets no gradient, so padding changes nothing.
            weight, bias = self._layer(f"{cnn}linear.0")
            missing = CNN_FEATURES - len(weight)
            layers[_DENSE_AFTER_THEM] = (
                functional.pad(weight, (0, 0, 0, missing)),
                functional.pad(bias, (0, missing)),
            )
            for place, (weight, bias) in layers.items():
                found |= with_prefix(f"towers.{index}.{place}.", {"weight": weight, "bias": bias})
        return found

    def _on_features(self, weight: Tensor, actions: int = 0, *, is_log: bool = False) -> Tensor:
        """Rearranges the columns of a layer that reads the features, followed by any actions."""
        if self._encoder is not None:
            return weight
        networks, layout = self._networks, self._agent.policy.layout
        seen, widths = networks.model.spaces[0], (networks.cnn_features, CNN_FEATURES)
        columns = feature_columns(layout, seen, networks.towers, widths)
        sizes = [len(places) for places in columns.values()]
        if weight.ndim != 2 or weight.shape[1] != sum(sizes) + actions:
            raise FastRLError(
                f"its first layer has weights of shape {list(weight.shape)}, but its spaces give"
                f" that layer {sum(sizes) + actions:,} inputs"
            )
        *parts, of_actions = weight.split([*sizes, actions], 1)
        ours = weight.new_zeros(
            len(weight), len(networks.towers) * CNN_FEATURES + width(layout.features)
        )
        for (path, space), part in zip(leaves(seen), parts, strict=True):
            if is_sb3_image(space) and path not in networks.towers and self._normalizes_images:
                # The model's MLP read pixels from 0 to 1, and fastrl's reads them as they are.
                part = part - np.log(_PIXEL_RANGE) if is_log else part / _PIXEL_RANGE
                self.only_moves = False
            ours[:, torch.from_numpy(columns[path])] = part
        return torch.cat([ours, of_actions], 1)

    def _mlp(self, stream: Stream, actions: int = 0) -> list[Layer]:
        (weight, bias), *others = map(self._layer, stream.layers)
        if not self._networks.model.is_recurrent:
            weight = self._on_features(weight, actions)
        return [(weight, bias), *others]

    def _lstm(self, name: str) -> Tensors:
        cell = {part: self._take(f"{name}.{part}_l0") for part in _LSTM_TENSORS}
        return with_prefix("cell.", cell | {"weight_ih": self._on_features(cell["weight_ih"])})

    def _log_std(self, name: str) -> Tensors:
        """The actor's standard deviation, if it has one."""
        networks = self._networks
        reads_features = len(networks.actor.layers) == 1 and not networks.model.is_recurrent
        if f"{name}.weight" in self._tensors:
            weight, bias = self._layer(name)
            head = self._on_features(weight) if reads_features else weight, bias
            return with_prefix("log_std_head.", _named([head]))
        if name not in self._tensors:
            return {}
        if (log_std := self._take(name)).ndim == 1:
            return {"log_std": log_std}
        # gSDE has one for each feature and action, or without `full_std` for each feature.
        log_std = log_std.expand(-1, self._agent.policy.actions.dims)
        if reads_features:
            log_std = self._on_features(log_std.T, is_log=True).T
        return {"log_std_head.log_std": log_std.contiguous()}

    def _on_policy(self) -> Tensors:
        networks, (critic,) = self._networks, self._networks.critics
        actor, values = self._mlp(networks.actor), self._mlp(critic)
        policy, encoder = self._agent.policy, self._extractor(networks.actor.extractor)
        is_binary = isinstance(policy.actions.space, spaces.MultiBinary)
        if is_binary and 2 * len(actor[-1][0]) == policy.actions.size:
            # A Bernoulli's logit x becomes the two logits (0, x) of a categorical.
            weight, bias = (torch.stack([0 * x, x], 1).flatten(0, 1) for x in actor[-1])
            actor[-1], self.only_moves = (weight, bias), False
        found = with_prefix("encoder.", encoder) | with_prefix("actor.", _named(actor))
        found |= self._log_std("log_std")

        has_critic_lstm = networks.model.is_recurrent and "critic.weight" not in self._tensors
        if networks.model.is_recurrent:
            found |= with_prefix("actor_rnn.", self._lstm("lstm_actor"))
        if has_critic_lstm:
            is_shared = "lstm_critic.weight_ih_l0" not in self._tensors
            lstm = self._lstm("lstm_actor" if is_shared else "lstm_critic")
            found |= with_prefix("critic_rnn.", lstm)
        elif networks.model.is_recurrent:
            # A linear layer with no activation replaces the LSTM, and merges with the next one.
            (inner, inner_bias), (outer, outer_bias) = self._layer("critic"), values[0]
            values[0] = self._on_features(outer @ inner), outer @ inner_bias + outer_bias
            self.only_moves = False

        of_critic = self._extractor(critic.extractor)
        has_encoder = policy.actor.module.encoder is not None
        if policy.critic is policy.actor or not has_encoder:
            return found | with_prefix("critic.", _named(values))
        prefixes = (
            ("critic_rnn.encoder.", "critic.") if has_critic_lstm else ("critic.0.", "critic.1.")
        )
        return (
            found | with_prefix(prefixes[0], of_critic) | with_prefix(prefixes[1], _named(values))
        )

    def _off_policy(self) -> Tensors:
        networks, policy = self._networks, self._agent.policy
        found = with_prefix("encoder.", self._extractor(networks.actor.extractor))
        found |= with_prefix("actor.", _named(self._mlp(networks.actor)))
        found |= self._log_std("actor.log_std")
        for index, stream in enumerate(networks.critics):
            critic = _named(self._mlp(stream, policy.actions.size))
            if policy.actor.module.encoder is not None:
                encoder = with_prefix("encoder.", self._extractor(stream.extractor))
                critic = encoder | with_prefix("head.", critic)
            found |= with_prefix(f"{critic_prefix(index)}critic.", critic)
        return found


def _named(layers: list[Layer]) -> Tensors:
    named: Tensors = {}
    for index, (weight, bias) in enumerate(layers):
        named |= with_prefix(f"layers.{index}.", {"weight": weight, "bias": bias})
    return named


def is_target(name: str) -> bool:
    return name.partition(".")[0].endswith("_target")


def convert_weights(networks: Networks, agent: AgentInternals) -> Conversion:
    """Raises if the model has weights that would be left over."""
    weights = networks.model.weights
    conversion = Conversion(networks, agent, weights)
    # An on-policy model lists the actor's extractor twice, and a shared one three times.
    repeated = ["pi_features_extractor."]
    if networks.shares_extractor:
        repeated.append("vf_features_extractor.")
    for name in weights:
        if not (name in conversion.read or is_target(name) or name.startswith(tuple(repeated))):
            remedy = "fastrl cannot rebuild that policy"
            if "features_extractor." in name:
                remedy = "in Python, pass an instance of the extractor to fastrl.load as encoder="
            raise FastRLError(
                f"Stable-Baselines3's usual networks have no place for its weights {name}: {remedy}"
            )
    return conversion
