"""An agent's actions, values and probabilities, with the checks that a user's observations need."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._config.fields import NATURAL
from fastrl._envs.spaces import Array
from fastrl._envs.spaces.masks import MASK_KEY
from fastrl._envs.spaces.trees import pick, take
from fastrl._models.distributions import POLICY_NOT_FINITE, masked
from fastrl._models.greedy_policy import GreedyPolicy
from fastrl._models.policy import Policy
from fastrl._models.probabilities import class_log_probs, log_prob
from fastrl._utils.errors import FastRLError, RunError, log
from fastrl._utils.seeding import RngStream, stream_key
from fastrl._utils.state_dict import StateDict, Stateful

_STATELESS_CALLS_TO_WARN = 10


class Predictor(Stateful):
    def __init__(self, policy: Policy, seed: int) -> None:
        self._policy, self._key = policy, stream_key(seed, RngStream.PREDICTED_ACTIONS)
        self._samples = 0
        """How many calls have sampled actions. The count seeds the next call's noise."""
        self._stateless_calls = 0
        self._has_missed_masks = False

    def state_dict(self) -> StateDict:
        return StateDict(counters={"predictions": self._samples})

    def load_state_dict(self, state: StateDict) -> None:
        self._samples = NATURAL.parse("predictions", state.counters["predictions"])

    def predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, masks: Any
    ) -> tuple[Any, Any]:
        rows, batched, stack = self._policy.preprocessor.encode(observation, state, episode_start)
        masks = self._masks(observation, rows, masks, batched=batched)
        layout = self._policy.layout
        if layout.is_stateful:
            self._watch_for_dropped_state(state is None and episode_start is None)
        noise = None
        if not deterministic:
            noise = (self._key, self._samples)
            self._samples += 1
        hidden_states = layout.new_hidden_states(len(rows))
        actions = self._policy.act(rows, noise, hidden_states, masks)
        next_state = layout.state_of(stack, hidden_states) if layout.is_stateful else None
        return actions if batched else take(actions, 0), next_state

    def probabilities(self, observation: Any, state: Any, episode_start: Any, masks: Any) -> Array:
        actions = self._policy.actions
        if actions.dims:
            raise FastRLError(
                f"action_probabilities is for discrete actions, unlike {actions.space}: log_prob"
                " gives the density of a stochastic policy"
            )
        outputs, batched = self._outputs(observation, state, episode_start, masks)
        found: Array = class_log_probs(actions, outputs["policy"]).exp().numpy()
        return found if batched else found[0]

    def log_prob(
        self, observation: Any, actions: Any, state: Any, episode_start: Any, masks: Any
    ) -> Any:
        outputs, batched = self._outputs(observation, state, episode_start, masks)
        found = log_prob(self._policy.actions, self._policy.distribution, outputs, actions).numpy()
        return found if batched else found[0]

    def _outputs(
        self, observation: Any, state: Any, episode_start: Any, masks: Any
    ) -> tuple[dict[str, Tensor], bool]:
        """Returns the distribution that `predict` samples, in float64, and if it is a batch."""
        policy = self._policy
        rows, batched, _ = policy.preprocessor.encode(observation, state, episode_start)
        masks = self._masks(observation, rows, masks, batched=batched, caller="this call")
        heads = policy.actor.forward(rows, policy.distribution.heads)
        outputs = {head: output.double() for head, output in heads.items()}
        if masks is not None:
            outputs["policy"] = masked(outputs["policy"], torch.from_numpy(masks))
        if any(output.isnan().any() or output.isposinf().any() for output in outputs.values()):
            raise RunError(POLICY_NOT_FINITE)
        if isinstance(policy, GreedyPolicy):
            outputs["policy"] = policy.probabilities(outputs["policy"]).log()
        return outputs, batched

    def _masks(
        self, observation: Any, rows: Tensor, given: Any, *, batched: bool, caller: str = "predict"
    ) -> Array | None:
        """Combines the masks that the user gave with any that are in the observation."""
        policy, codec = self._policy, self._policy.layout.codec.masks
        if given is None and not policy.task_spec.masks:
            return None
        if not codec.size:
            raise FastRLError(
                f"action_masks apply to discrete actions, unlike {policy.actions.space}"
            )
        masks = rows.numpy()[:, policy.layout.mask] if policy.task_spec.masks else 1
        if given is not None:
            masks = masks * codec.rows(given, len(rows)).astype(np.float32)
        elif policy.layout.codec.mask_key:
            pick(observation, (MASK_KEY,), "the observation")
        elif not self._has_missed_masks:
            self._has_missed_masks = True
            log.warning(
                f"this policy trained with action masks, but {caller} got no action_masks, so it"
                " may choose an illegal action"
            )
        masks = np.asarray(masks)
        if np.isnan(masks).any():
            raise FastRLError("the action mask holds NaN")
        if (closed := codec.first_without_legal_action(masks)) is not None:
            index, problem = closed
            raise FastRLError(f"observation {index}: {problem}" if batched else problem)
        return masks

    def _watch_for_dropped_state(self, stateless: bool) -> None:
        self._stateless_calls = self._stateless_calls + 1 if stateless else 0
        if self._stateless_calls == _STATELESS_CALLS_TO_WARN:
            log.warning(
                "this policy sees past observations, but predict keeps being called without the"
                " state that it returned, so each observation counts as an episode's first"
            )

    def value(self, observation: Any, state: Any, episode_start: Any, privileged_state: Any) -> Any:
        policy, layout = self._policy, self._policy.layout
        if privileged_state is not None and policy.layout.codec.states is None:
            raise FastRLError("privileged_state is for a central critic, and this agent has none")
        if policy.task_spec.agents > 1 and policy.layout.codec.states is not None:
            raise FastRLError("a central critic of several agents serves only their training")
        rows, batched, _ = policy.preprocessor.encode(
            observation, state, episode_start, privileged_state
        )
        if not rows[:, layout.state].isfinite().all():
            raise FastRLError("the central critic needs a finite privileged_state")
        if not rows[:, layout.hidden_state].isfinite().all():
            raise FastRLError(
                "the critic's part of state is not known: predict can carry a central critic's"
                " hidden state only if the privileged state is in the observation"
            )
        values: Array = self._policy.values(rows).numpy()
        return values if batched else values[0]
