"""`model.policy`: the agent's live layers, arranged and named as in Stable-Baselines3.

So its `state_dict` has the same keys as there, and whatever changes its weights changes the agent.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrl._config.schedules import Linear
from fastrl._envs.spaces.trees import pick
from fastrl._models.inputs import ObsStructure
from fastrl._models.modules.actor_critic import given_to
from fastrl._models.modules.cnn import Cnn
from fastrl._models.modules.mlp import Mlp
from fastrl._models.networks.base import Network
from fastrl._models.torch_inputs import actor_inputs
from fastrl._utils.errors import FastRLError
from fastrl.sb3._distributions import ActionDistribution
from fastrl.sb3._envs import channels_first
from fastrl.sb3._files import writing

if TYPE_CHECKING:
    from fastrl.sb3._model import Model


class _Part(nn.Module):
    """A module with these children, whose `forward` runs a network of the agent's."""

    def __init__(self, run: Callable[..., Any] | None = None, **children: Any) -> None:
        super().__init__()
        self._run = run
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *arguments: Any, **named: Any) -> Any:
        if self._run is None:
            raise FastRLError("this part of the policy only holds weights, and cannot be called")
        return self._run(*arguments, **named)

    def __deepcopy__(self, memo: Any) -> Any:
        raise FastRLError("a part of the policy cannot be copied alone: copy model.policy")


def _layers(mlp: Any, *, with_head: bool = True) -> nn.Sequential:
    hidden = [part for layer in mlp.layers[:-1] for part in (layer, type(mlp.nonlinearity)())]
    return nn.Sequential(*hidden, *mlp.layers[-1:] if with_head else ())


def _extractor(encoder: Any) -> nn.Module:
    if isinstance(encoder, Cnn) and len(encoder.towers) == 1:
        *convolutions, dense, activation = encoder.towers[0].children()
        cnn, linear = nn.Sequential(*convolutions), nn.Sequential(dense, activation)
        return _Part(lambda images: linear(cnn(images)), cnn=cnn, linear=linear)
    return nn.Flatten() if encoder is None else getattr(encoder, "sb3_extractor", encoder)


def _split(critic: Any) -> tuple[Any, Mlp]:
    """A separate critic may have its own copy of the encoder before its layers."""
    if isinstance(critic, Mlp):
        return None, critic
    encoder, head = critic.children()
    return encoder, head


class PolicyModule(nn.Module):
    """Its methods take observations as tensors, in batches, unless they say otherwise."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model, self._policy = model, model._internals.policy
        self.observation_space, self.action_space = model.observation_space, model.action_space
        self.device = model.device

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the policy of a copy of the model, since it acts through its agent."""
        return getattr, (self._model, "policy")

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(
                f"fastrl.sb3's policy has no attribute {name!r}. model.agent is the fastrl agent"
                " that it belongs to"
            ) from None

    def _inputs(self, observations: Any) -> Tensor:
        layout = self._policy.layout
        leaves = layout.codec.observations.leaves
        return actor_inputs(layout, [pick(observations, x.path, "the observation") for x in leaves])

    def _outputs(self, network: Network, observations: Any, *heads: str) -> dict[str, Tensor]:
        if self._policy.layout.is_stateful:
            raise FastRLError("a recurrent policy acts only through predict")
        outputs: dict[str, Tensor] = network.module(self._inputs(observations), heads)
        return outputs

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        """Takes NumPy values. Returns a batch of tensors, and whether it was given a batch."""
        observation = channels_first(observation, self._model._images)
        codec = self._policy.layout.codec.observations
        is_batch = codec.encode(observation)[1]
        tensors = {}
        for leaf in codec.leaves:
            array = np.array(pick(observation, leaf.path, "the observation"))
            tensors[leaf.path] = torch.as_tensor(array.reshape(-1, *leaf.shape), device=self.device)
        return tensors.get((), {path[0]: x for path, x in tensors.items() if path}), is_batch

    def predict(self, *arguments: Any, **named: Any) -> tuple[Any, Any]:
        return self._model.predict(*arguments, **named)

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)

    def scale_action(self, action: Any) -> Any:
        low, high = (getattr(self.action_space, end) for end in ("low", "high"))
        return (2 * action - (low + high)) / (high - low)

    def unscale_action(self, scaled_action: Any) -> Any:
        low, high = (getattr(self.action_space, end) for end in ("low", "high"))
        return (scaled_action * (high - low) + (low + high)) / 2

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if assign:
            raise FastRLError("assign=True would part the policy from the agent's weights")
        return super().load_state_dict(state_dict, strict)

    def parameters_to_vector(self) -> Any:
        return nn.utils.parameters_to_vector(self.parameters()).detach().cpu().numpy()

    def load_from_vector(self, vector: Any) -> None:
        parameters = list(self.parameters())
        pieces = torch.as_tensor(vector).split([parameter.numel() for parameter in parameters])
        for parameter, piece in zip(parameters, pieces, strict=True):
            parameter.detach().copy_(piece.view_as(parameter))

    def save(self, path: Any) -> None:
        """Writes the pickle that Stable-Baselines3's policy classes open with their `load`."""
        model = self._model
        rate = model.lr_schedule(1)
        arguments = {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": Linear(rate, rate),
            **({"use_sde": True} if model.agent.settings.get("use_sde") else {}),
            **({"n_critics": 1} if model._algo == "ddpg" else {}),
            **model.policy_kwargs,
        }
        weights = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        with writing(path, "") as file:
            torch.save({"state_dict": weights, "data": arguments}, file)


class ActorCriticPolicy(PolicyModule):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        assert self._policy.critic is not None
        actor, critic = self._policy.actor.module, self._policy.critic.module
        if actor.log_std is not None:
            self.log_std = actor.log_std
        elif actor.log_std_head is not None:
            self.log_std = getattr(actor.log_std_head, "log_std")  # noqa: B009
        own_encoder, values = _split(critic.critic)
        self.features_extractor = self.pi_features_extractor = shared = _extractor(actor.encoder)
        self.vf_features_extractor = shared if own_encoder is None else _extractor(own_encoder)
        policy_net, value_net = (_layers(x, with_head=False) for x in (actor.actor, values))
        self.mlp_extractor = _Part(
            lambda features: (policy_net(features), value_net(features)),
            policy_net=policy_net,
            value_net=value_net,
        )
        vars(self.mlp_extractor).update(forward_actor=policy_net, forward_critic=value_net)
        assert isinstance(actor.actor, Mlp)
        self.action_net, self.value_net = actor.actor.layers[-1], values.layers[-1]
        for name, rnn in (("lstm_actor", actor.actor_rnn), ("lstm_critic", critic.critic_rnn)):
            if rnn is not None:
                weights = {f"{key}_l0": value for key, value in rnn.cell.named_parameters()}
                setattr(self, name, _Part(None, **weights))

    def extract_features(self, obs: Any) -> Tensor:
        module, inputs = self._policy.actor.module, self._inputs(obs)
        if module.encoder is None:
            return inputs
        structure = ObsStructure(
            self._policy.layout.codec.observations, self._policy.layout.frame_stack
        )
        given = given_to(module.encoder, inputs.unflatten(1, module.input_shape), structure)
        features: Tensor = module.encoder(given)
        return features

    def get_distribution(self, obs: Any, action_masks: Any = None) -> ActionDistribution:
        outputs = self._outputs(self._policy.actor, obs, *self._policy.distribution.heads)
        return ActionDistribution(self._policy.actions, outputs, action_masks)

    def predict_values(self, obs: Any) -> Tensor:
        assert self._policy.critic is not None
        return self._outputs(self._policy.critic, obs, "value")["value"]

    def evaluate_actions(
        self, obs: Any, actions: Tensor, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the values, the actions' log-probabilities, and the entropies."""
        distribution = self.get_distribution(obs, action_masks)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()

    def forward(
        self, obs: Any, deterministic: bool = False, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the actions, which are not clipped, the values, and the log-probabilities."""
        distribution = self.get_distribution(obs, action_masks)
        actions = distribution.get_actions(deterministic)
        shaped = actions.reshape(-1, *self.action_space.shape or ())
        return shaped, self.predict_values(obs), distribution.log_prob(actions)


class DQNPolicy(PolicyModule):
    def __init__(self, model: Model, targets: list[Network]) -> None:
        super().__init__(model)
        self._name = name = "quantile_net" if model._algo == "qrdqn" else "q_net"
        setattr(self, name, self._q_network(self._policy.actor))
        setattr(self, f"{name}_target", self._q_network(targets[0]))

    def _q_network(self, network: Network) -> _Part:
        def run(obs: Any) -> Tensor:
            values = self._outputs(network, obs, "value")["value"]
            shape = (len(values), -1, self._policy.actions.size)
            return values if self._name == "q_net" else values.view(shape)

        layers = {self._name: _layers(network.module.actor)}
        return _Part(run, features_extractor=_extractor(network.module.encoder), **layers)

    def forward(self, obs: Any, deterministic: bool = True) -> Tensor:
        return self._outputs(self._policy.actor, obs, "policy")["policy"].argmax(1)


class ContinuousPolicy(PolicyModule):
    """The policy of DDPG, TD3, SAC and TQC. Its actions lie between -1 and 1."""

    def __init__(self, model: Model, targets: list[Network]) -> None:
        super().__init__(model)
        actor, *critics = self._policy.networks
        self.actor = self._actor(actor)
        if len(targets) > len(critics):
            self.actor_target = self._actor(targets[-1])
        self.critic = self._critic(critics)
        self.critic_target = self._critic(targets[: len(critics)])

    def _actor(self, network: Network) -> _Part:
        module, heads = network.module, self._policy.distribution.heads

        def run(obs: Any, deterministic: bool = False) -> Tensor:
            outputs = self._outputs(network, obs, *heads)
            means = outputs["policy"]
            if "log_std" in outputs and not deterministic:
                means = means + outputs["log_std"].clamp(-20, 2).exp() * torch.randn_like(means)
            return means.tanh()

        extractor, mlp = _extractor(module.encoder), module.actor
        head: Any = module.log_std_head
        if head is None:
            return _Part(run, features_extractor=extractor, mu=_layers(mlp).append(nn.Tanh()))
        assert isinstance(mlp, Mlp)
        mu, log_std = mlp.layers[-1], getattr(head, "log_std", None)
        if log_std is None:
            log_std = head.layers[0]
        else:  # With gSDE, the means are clipped.
            mu = nn.Sequential(mu, nn.Hardtanh(-2, 2))
        latent = _layers(mlp, with_head=False)
        return _Part(run, features_extractor=extractor, latent_pi=latent, mu=mu, log_std=log_std)

    def _critic(self, networks: list[Network]) -> _Part:
        def run(obs: Any, actions: Tensor) -> Any:
            inputs = torch.cat([self._inputs(obs), actions], 1)
            values = tuple(network.module(inputs, ("value",))["value"] for network in networks)
            return torch.stack(values, 1) if self._model._algo == "tqc" else values

        encoders, heads = zip(*(_split(x.module.critic) for x in networks), strict=True)
        part = _Part(run, features_extractor=_extractor(encoders[0]))
        for index, head in enumerate(heads):
            part.add_module(f"qf{index}", _layers(head))
        # Each critic has its own extractor. The others follow the first when weights are loaded.
        others = [_extractor(encoder) for encoder in encoders[1:] if encoder is not None]

        def copy_extractor(*_: Any) -> None:
            for other in others:
                other.load_state_dict(part.get_submodule("features_extractor").state_dict())

        nn.Module.register_load_state_dict_post_hook(part, copy_extractor)
        return part

    def forward(self, obs: Any, deterministic: bool = False) -> Tensor:
        actions: Tensor = self.actor(obs, deterministic)
        return actions


def policy_module(model: Model) -> PolicyModule:
    targets = getattr(model._internals.trainer.algorithm, "_target_networks", None)
    if targets is None:
        return ActorCriticPolicy(model)
    kind = DQNPolicy if model._algo in ("dqn", "qrdqn") else ContinuousPolicy
    return kind(model, [target.network for target in targets])
