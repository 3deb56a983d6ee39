"""A policy as one torch module, from raw observations to actions, values and the next state."""

import copy
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrl._envs.spaces import ActionCodec, ScaledActionCodec
from fastrl._envs.spaces.actions import ActionLeaf, is_integer_box
from fastrl._envs.spaces.masks import MASK_KEY
from fastrl._envs.spaces.step_codec import width
from fastrl._envs.spaces.trees import Path
from fastrl._models.distributions import masked
from fastrl._models.inputs import RnnState
from fastrl._models.modules.actor_critic import ACTOR_HIDDEN_STATE
from fastrl._models.networks.base import Network
from fastrl._models.normalizers import Scaling
from fastrl._models.policy import Policy
from fastrl._models.torch_inputs import actor_inputs

_EXAMPLE_ROWS = 3


def _name(root: str, path: Path) -> str:
    return ".".join([root, *map(str, path)])


class ExportedPolicy(nn.Module):
    """It leaves out a central critic, whose privileged state is not there once a policy is
    deployed.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy, self._has_value = policy, policy.layout.codec.states is None
        self._networks = policy.networks if self._has_value else [policy.actor]
        self.parts = nn.ModuleList(copy.deepcopy(net.module) for net in self._networks).cpu()
        self.linear = policy.linear_baseline and copy.deepcopy(policy.linear_baseline).cpu()
        scalers = (network.input_spec.scaler for network in self._networks)
        self._scalings = [s and Scaling(*(x.cpu().clone() for x in s)) for s in scalers]
        self._hidden_states = {
            name: width(columns)
            for name, columns in policy.layout.hidden_states.items()
            if self._has_value or name == ACTOR_HIDDEN_STATE
        }
        # The critic's output is turned into a value by an affine map.
        ends = torch.tensor([[0.0], [1.0]], dtype=torch.float64)
        offset, at_one = policy.preprocessor.to_values(ends)
        self._value_offset, self._value_scale = offset.float(), (at_one - offset).float()

    def examples(self) -> dict[str, Tensor]:
        """Returns an example of each input, by name."""
        policy, depth, examples = self._policy, self._policy.layout.frame_stack.depth, {}
        for leaf in policy.layout.codec.observations.leaves:
            shape = (
                (_EXAMPLE_ROWS, depth, *leaf.shape) if depth > 1 else (_EXAMPLE_ROWS, *leaf.shape)
            )
            examples[_name("observation", leaf.path)] = torch.zeros(
                shape, dtype=torch.int64 if leaf.classes else torch.float32
            )
        if policy.task_spec.masks:
            examples[MASK_KEY] = torch.ones(_EXAMPLE_ROWS, policy.actions.logits, dtype=torch.bool)
        if self._hidden_states:
            examples["state"] = torch.zeros(_EXAMPLE_ROWS, sum(self._hidden_states.values()))
        return examples

    def output_names(self) -> list[str]:
        names = [_name("action", path) for path in self._policy.actions.leaves]
        if self._has_value:
            names.append("value")
        if self._hidden_states:
            names.append("next_state")
        return names

    def forward(self, given: list[Tensor]) -> tuple[Tensor, ...]:
        policy, count = self._policy, len(self._policy.layout.codec.observations.leaves)
        rows, hidden_states = actor_inputs(policy.layout, given[:count]), {}
        if self._hidden_states:
            parts = given[-1].split(list(self._hidden_states.values()), 1)
            hidden_states = dict(zip(self._hidden_states, parts, strict=True))
        rnn_state = RnnState(hidden_states.copy())

        def run(index: int, inputs: Tensor) -> Any:
            heads = [head for head in self._networks[index].head_sizes if head != "log_std"]
            outputs = self.parts[index](self._scaled(index, inputs), heads, rnn_state)
            hidden_states.update({name: outputs[name] for name in hidden_states if name in outputs})
            return outputs

        def evaluate(network: Network, inputs: Tensor, heads: Collection[str]) -> Any:
            index = self._networks.index(network)
            return run(index, inputs) if index else of_actor

        of_actor = run(0, rows)
        if policy.task_spec.masks:
            of_actor["policy"] = masked(of_actor["policy"], given[count].float())
        results = self._actions(policy.distribution.mode_of(of_actor["policy"]))
        if self._has_value:
            if self.linear is None:
                value = policy.estimate_values(rows, evaluate)
            else:
                value = self.linear(self._scaled(0, rows), torch.zeros_like(rows[:, 0]))
            results.append(value * self._value_scale + self._value_offset)
        return (
            (*results, torch.cat(list(hidden_states.values()), 1))
            if hidden_states
            else tuple(results)
        )

    def _scaled(self, index: int, inputs: Tensor) -> Tensor:
        if (scaling := self._scalings[index]) is None:
            return inputs
        if not (pixels := self._policy.layout.pixels):
            return scaling.apply(inputs)
        return torch.cat([inputs[:, :pixels], scaling.apply(inputs[:, pixels:])], 1)

    def _actions(self, samples: Tensor) -> list[Tensor]:
        codec, count = self._policy.actions, len(self._policy.actions.segments)
        samples = classes = values = samples.reshape(-1, count + codec.dims)
        if count:
            classes = samples[:, :count].long() + torch.from_numpy(codec.first_classes)
        if codec.dims:
            values = samples[:, count:]
            if isinstance(codec, ScaledActionCodec):
                values = values * _floats(codec.half_range) + _floats(codec.centre)
            values = torch.minimum(torch.maximum(values, _floats(codec.low)), _floats(codec.high))
        actions = []
        for leaf in codec.leaves.values():
            if is_integer_box(leaf.space):
                entries = _whole_numbers(codec, leaf, samples[:, count:])
            else:
                entries = (classes if leaf.is_discrete else values)[:, leaf.entries]
            actions.append(entries.reshape(-1, *leaf.space.shape or ()))
        return actions


def _whole_numbers(codec: ActionCodec, leaf: ActionLeaf, samples: Tensor) -> Tensor:
    """Decodes a `Box` of integers. It works in float64, since float32 would move large bounds."""

    def of_leaf(array: Any) -> Tensor:
        return torch.tensor(array[leaf.entries], dtype=torch.float64)

    values = samples[:, leaf.entries].double()
    if isinstance(codec, ScaledActionCodec):
        values = values * of_leaf(codec.half_range) + of_leaf(codec.centre)
    values = torch.minimum(torch.maximum(values, of_leaf(codec.low)), of_leaf(codec.high))
    return values.round().to(torch.from_numpy(np.zeros(0, leaf.space.dtype)).dtype)


def _floats(array: Any) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)
