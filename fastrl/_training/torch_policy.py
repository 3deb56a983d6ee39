"""What `agent.to_torch()` returns: a copy of the policy that autograd can train."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrl._envs.spaces import ScaledActionCodec
from fastrl._envs.spaces.masks import MASK_KEY
from fastrl._envs.spaces.observations import Leaf
from fastrl._envs.spaces.step_codec import width
from fastrl._envs.spaces.trees import as_array, label, pick
from fastrl._models.distributions import masked
from fastrl._models.inputs import RnnState
from fastrl._models.modules.actor_critic import ACTOR_HIDDEN_STATE
from fastrl._models.normalizers import Scaling
from fastrl._models.policy import Policy, critic_prefix
from fastrl._models.probabilities import log_prob
from fastrl._models.torch_inputs import actor_inputs
from fastrl._training.copying import copy_modules
from fastrl._utils.errors import FastRLError
from fastrl.ops._moments import VARIANCE_EPSILON


class TorchPolicy(nn.Module):
    """A copy of an agent's networks and normalisers, on the CPU and in evaluation mode.

    Its `state_dict` has the agent's names, so `agent.load_state_dict(module.state_dict())` hands
    back what the module has learned. Its methods take a batch of observations as the environment
    gives them, in tensors or arrays. With `frame_stack` or `obs_differences`, their second axis
    holds the latest `frame_stack + obs_differences` observations, oldest first.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._layout, self._actions = policy.layout, policy.actions
        self._distribution = policy.distribution
        originals: dict[str, nn.Module] = {
            str(index): network.module for index, network in enumerate(policy.networks)
        }
        if policy.linear_baseline is not None:
            originals["baseline"] = policy.linear_baseline
        copies = {name: module.cpu() for name, module in copy_modules(originals, {}).items()}
        # A tuple hides it from torch, since its parts are registered below under their own names.
        self._actor = (copies["0"],)
        for name, module in copies.items():
            module.zero_grad()
            prefix = name if name == "baseline" else critic_prefix(int(name) - 1).removesuffix(".")
            parts = [*module.named_parameters(recurse=False), *module.named_children()]
            for part_name, part in [(prefix, module)] if prefix else parts:
                setattr(self, part_name, part)
        for name, tensor in policy.preprocessor.state_dict().shared.items():
            normalizer, _, statistic = name.partition(".")
            if not hasattr(self, normalizer):
                self.add_module(normalizer, nn.Module())
            self.get_submodule(normalizer).register_buffer(statistic, tensor.to("cpu", copy=True))
        self._standardized: tuple[Tensor, Tensor] | None = None
        """Which inputs the observation normaliser applies to, and where it clips each."""
        if scaler := policy.preprocessor.obs_groups.scalers.get("obs_normalizer"):
            self._standardized = scaler.chosen.cpu(), scaler.scaling.limit.to("cpu", copy=True)
        self.eval()

    def forward(
        self, observation: Any, state: Tensor | None = None, *, action_masks: Any = None
    ) -> Any:
        """Returns the actor's outputs, as `[batch, size]`.

        They are the logits of discrete actions, or DQN's Q-values, followed by the deterministic
        `Box` actions, in the action space's units and before any clipping. A recurrent actor
        returns `(outputs, state)`, where a `state` of None or zeros begins an episode.
        """
        outputs = self._outputs(observation, state, action_masks)
        policy, codec = outputs["policy"], self._actions
        if isinstance(codec, ScaledActionCodec):
            half_range, centre = (policy.new_tensor(x) for x in (codec.half_range, codec.centre))
            policy = policy.tanh() * half_range + centre
        return (policy, outputs[ACTOR_HIDDEN_STATE]) if ACTOR_HIDDEN_STATE in outputs else policy

    def log_prob(
        self,
        observation: Any,
        actions: Any,
        state: Tensor | None = None,
        *,
        action_masks: Any = None,
    ) -> Tensor:
        """Returns the log-probability of each action, with gradients for the weights.

        It is that of `agent.log_prob`, except that DQN's is a softmax of the Q-values.
        """
        outputs = self._outputs(observation, state, action_masks)
        return log_prob(self._actions, self._distribution, outputs, actions)

    def _outputs(self, observation: Any, state: Tensor | None, masks: Any) -> dict[str, Tensor]:
        layout, (actor,) = self._layout, self._actor
        weights = next(actor.parameters())
        leaves = layout.codec.observations.leaves
        batches = [self._batch_of(leaf, observation).to(weights.device) for leaf in leaves]
        if len({len(batch) for batch in batches}) > 1:
            raise FastRLError("the parts of the observation are batches of different sizes")
        inputs = self._normalized(actor_inputs(layout, batches, weights.dtype))
        hidden_states = self._hidden_states(state, inputs)
        heads = (*self._distribution.heads, *hidden_states)
        outputs: dict[str, Tensor] = actor(inputs, heads, RnnState(hidden_states))
        own_masks = None
        if layout.codec.mask_key:
            own_masks = pick(observation, (MASK_KEY,), "the observation")
        for given in (own_masks, masks):
            if given is not None:
                outputs["policy"] = masked(outputs["policy"], self._mask_rows(given, inputs))
        return outputs

    def _batch_of(self, leaf: Leaf, observation: Any) -> Tensor:
        value = pick(observation, leaf.path, "the observation")
        depth = self._layout.frame_stack.depth
        if not isinstance(value, Tensor):
            value = torch.from_numpy(np.array(leaf.numbers(value)))
        shape = (depth, *leaf.shape) if depth > 1 else leaf.shape
        if value.ndim == 0 or value.shape[1:] != shape:
            raise FastRLError(
                f"{label('the observation', leaf.path)} must be a batch of shape"
                f" [{', '.join(map(str, ('batch', *shape)))}], not {list(value.shape)}"
            )
        if leaf.classes:
            leaf.encode(as_array(value).reshape(-1, *leaf.shape))  # It refuses an unknown class.
        batch: Tensor = value
        return batch

    def _normalized(self, inputs: Tensor) -> Tensor:
        """It reads the statistics at each call, since the user may set or load them."""
        if self._standardized is None:
            return inputs
        chosen, limit = (tensor.to(inputs.device) for tensor in self._standardized)
        shift = self.get_buffer("obs_normalizer.mean").where(chosen, 0)
        scale = (self.get_buffer("obs_normalizer.variance") + VARIANCE_EPSILON).rsqrt()
        scaling = Scaling(*(x.to(inputs.dtype) for x in (shift, scale.where(chosen, 1), limit)))
        pixels = self._layout.pixels
        return torch.cat([inputs[:, :pixels], scaling.apply(inputs[:, pixels:])], 1)

    def _hidden_states(self, state: Tensor | None, inputs: Tensor) -> dict[str, Tensor]:
        if (columns := self._layout.hidden_states.get(ACTOR_HIDDEN_STATE)) is None:
            if state is not None:
                raise FastRLError("this actor is not recurrent, so state must be None")
            return {}
        shape = (len(inputs), width(columns))
        if state is None:
            state = inputs.new_zeros(shape)
        if not isinstance(state, Tensor) or state.shape != shape:
            raise FastRLError(f"state must be a tensor that the module returned, of shape {shape}")
        return {ACTOR_HIDDEN_STATE: state}

    def _mask_rows(self, masks: Any, inputs: Tensor) -> Tensor:
        codec = self._layout.codec.masks
        if not codec.size:
            raise FastRLError(
                f"action_masks apply to discrete actions, unlike {self._actions.space}"
            )
        rows = codec.rows(masks, len(inputs))
        if (closed := codec.first_without_legal_action(rows)) is not None:
            raise FastRLError("observation {}: {}".format(*closed))
        return inputs.new_tensor(rows)
