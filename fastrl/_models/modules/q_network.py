"""The torch module of DQN's and QR-DQN's network."""

from collections.abc import Collection

from torch import Tensor

from fastrl._models.inputs import ObsStructure, RnnState
from fastrl._models.modules.actor_critic import NO_RNN_STATE, ActorCritic, CustomModules


class QNetwork(ActorCritic):
    """The head `value` has the quantiles of each action's return, as [quantiles, actions]
    flattened. The head `policy` has their means, Q(s, a). DQN has a single quantile.

    The `actor` computes the quantiles. If there is a `critic` too, the network is dueling: the
    actor computes advantages A(s, a), the critic computes V(s), and

        Q(s, a) = V(s) + A(s, a) - mean over a of A(s, a)
    """

    def __init__(
        self, inputs: ObsStructure, parts: CustomModules, quantiles: int, actions: int
    ) -> None:
        super().__init__(inputs, parts, value_size=quantiles)
        self._shape = (quantiles, actions)

    def forward(
        self, rows: Tensor, heads: Collection[str], rnn_state: RnnState = NO_RNN_STATE
    ) -> dict[str, Tensor]:
        streams = super().forward(rows, ("policy", "value"), rnn_state)
        quantiles = streams["policy"].reshape(-1, *self._shape)
        if self.critic is not None:
            baseline = streams["value"].unsqueeze(2) - quantiles.mean(2, keepdim=True)
            quantiles = quantiles + baseline
        outputs = {}
        if "policy" in heads:
            outputs["policy"] = quantiles.mean(1)
        if "value" in heads:
            outputs["value"] = quantiles.flatten(1)
        return outputs
