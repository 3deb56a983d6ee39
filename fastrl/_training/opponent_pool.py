"""The opponents of self-play: frozen snapshots of the policy, or random players for evaluation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastrl._config.base import AgentSettings
from fastrl._config.fields import NATURAL
from fastrl._distributed.base import Communicator
from fastrl._envs.spaces import Array
from fastrl._models.distributions import masked
from fastrl._models.policy import Policy
from fastrl._utils.state_dict import StateDict, Stateful, require_matching

_PREFIX = "opponents."
_SHARE_OF_THE_NEWEST = 0.5


class RandomOpponents:
    """They take each legal action equally often, and continuous ones from a standard normal."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def choose(self, rng: np.random.Generator) -> "RandomOpponents":
        return self

    def report(self, opponent: Any, score: float) -> None:
        pass

    def act(
        self, encoded: Array, states: Sequence[Array | None], noise: tuple[int, int]
    ) -> tuple[Any, Sequence[Array | None]]:
        policy, sizes = self._policy, self._policy.distribution.head_sizes.items()
        outputs = {head: torch.zeros(len(encoded), size, device="cpu") for head, size in sizes}
        if policy.task_spec.masks:
            masks = torch.from_numpy(encoded[:, policy.layout.codec.mask])
            outputs["policy"] = masked(outputs["policy"], masks)
        return policy.actions.decode(policy.distribution.sample(outputs, *noise).numpy()), states


class FrozenOpponent(Stateful):
    """A snapshot of the policy. `number` is how many promotions came before it."""

    def __init__(self, policy: Policy, number: int) -> None:
        self._policy, self.number = policy.snapshot(), number

    def act(
        self, encoded: Array, states: Sequence[Array | None], noise: tuple[int, int]
    ) -> tuple[Any, Sequence[Array | None]]:
        policy, known = self._policy, next((s for s in states if s is not None), None)
        state = None if known is None else np.stack([known if s is None else s for s in states])
        rows, stack = policy.preprocessor.policy_inputs(encoded, state, [s is None for s in states])
        hidden_states = policy.layout.new_hidden_states(len(rows))
        actions = policy.act(rows, noise, hidden_states)
        if not policy.layout.is_stateful:
            return actions, states
        return actions, list(policy.layout.state_of(stack, hidden_states))

    def state_dict(self) -> StateDict:
        actor, prefix = self._policy.actor, f"{_PREFIX}{self.number}."
        tensors = actor.module.state_dict(prefix=prefix)
        if (scaler := actor.input_spec.scaler) is not None:
            tensors |= {f"{prefix}obs_shift": scaler.shift, f"{prefix}obs_scale": scaler.scale}
        return StateDict(shared=tensors)


class OpponentPool(Stateful):
    """The snapshots that the policy plays against. The first is the untrained policy.

    When the pool is full, that first one stays and the next oldest leaves, since a policy that
    meets only strong opponents forgets how to beat weak ones.
    """

    def __init__(self, policy: Policy, settings: AgentSettings, comm: Communicator) -> None:
        self._policy, self._settings, self._comm = policy, settings, comm
        self._members: list[FrozenOpponent] = []
        self._rank_tally, self._tally = np.zeros(2), np.zeros(2)
        """These are the count and the sum of the scores against the newest snapshot: in this rank's
        episodes since the last update, and in all ranks' since the last decision on a promotion.
        """

    def choose(self, rng: np.random.Generator) -> FrozenOpponent:
        members = self._members = self._members or [FrozenOpponent(self._policy, 0)]
        is_newest, other = rng.random() < _SHARE_OF_THE_NEWEST, rng.integers(len(members))
        return members[-1 if is_newest else other]

    def report(self, opponent: FrozenOpponent, score: float) -> None:
        if opponent.number == self._members[-1].number:
            self._rank_tally += (1, score)

    def after_update(self) -> dict[str, float | None]:
        """Adds the policy to the pool if it has scored well enough. Every rank decides alike."""
        s, members = self._settings, self._members
        self._comm.sum(self._rank_tally)
        games, total = self._tally = self._tally + self._rank_tally
        self._rank_tally.fill(0)
        if games >= s.promotion_games:
            self._tally = np.zeros(2)
            if total / games > s.promotion_score:
                members.append(FrozenOpponent(self._policy, members[-1].number + 1))
                self._trim()
        score = float(total / games) if games else None
        return {
            "opponent_score": score,
            "opponents": len(members),
            "promotions": members[-1].number,
        }

    def _trim(self) -> None:
        size = self._settings.pool_size
        first = int(size > 1)
        del self._members[first : first + max(len(self._members) - size, 0)]

    def state_dict(self) -> StateDict:
        """The entries are per rank, because a checkpoint may lack them."""
        numbers = [member.number for member in self._members]
        tensors = {
            f"{_PREFIX}numbers": torch.tensor(numbers, dtype=torch.int64, device="cpu"),
            f"{_PREFIX}tally": torch.from_numpy(self._tally),
        }
        for member in self._members:
            tensors |= member.state_dict().shared
        return StateDict(per_rank=tensors)

    def load_state_dict(self, state: StateDict) -> None:
        stored = state.per_rank
        if (numbers := stored.get(f"{_PREFIX}numbers")) is None:
            return
        self._tally = stored[f"{_PREFIX}tally"].double().numpy().reshape(2).copy()
        self._members = []
        for number in numbers.tolist():
            member = FrozenOpponent(self._policy, NATURAL.parse("an opponent's number", number))
            weights = {n: t for n, t in stored.items() if n.startswith(f"{_PREFIX}{number}.")}
            require_matching(member.state_dict().shared, weights)
            member.load_state_dict(StateDict(shared=weights))
            self._members.append(member)
        self._trim()
