"""A network with its optimiser."""

import math

from torch import Tensor

from fastrl._algos.descent import Descent, Number, begin_descent
from fastrl._algos.minibatches import Minibatches
from fastrl._comm.base import Communicator
from fastrl._nets.base import Network
from fastrl._objectives import Objective
from fastrl._optim import Adam
from fastrl._rollout import Batch
from fastrl._settings.agent import AgentSettings
from fastrl._settings.schedule import Coefficient, value_at


class Learner:
    def __init__(
        self,
        network: Network,
        settings: AgentSettings,
        threads: int,
        comm: Communicator,
        max_grad_norm: Coefficient | None = None,
    ) -> None:
        """A `max_grad_norm` replaces that of the settings."""
        self._max_grad_norm = settings.max_grad_norm if max_grad_norm is None else max_grad_norm
        self.network, self._settings = network, settings
        self.optimizer = Adam(
            network.parameters,
            network.gradients,
            threads,
            comm,
            settings.rms_prop_epsilon,
            settings.adam_epsilon,
        )

    def begin(self, learning_rate: Number, progress: float) -> Descent:
        self.set_rates(learning_rate, progress)
        return begin_descent(self.optimizer)

    def set_rates(self, learning_rate: Number, progress: float) -> None:
        optimizer = self.optimizer
        max_grad_norm = value_at(self._max_grad_norm, progress)
        optimizer.learning_rate = learning_rate
        optimizer.max_grad_norm = math.inf if max_grad_norm is None else max_grad_norm
        optimizer.weight_decay = value_at(self._settings.weight_decay, progress)

    def fit(
        self,
        minibatches: Minibatches,
        objective: Objective,
        batch: Batch,
        size: int | None,
        epochs: int,
        learning_rate: Number,
        progress: float,
    ) -> dict[str, Number]:
        """A step on each minibatch."""
        descent = self.begin(learning_rate, progress)
        for stats, _ in minibatches.gradients(self.network, objective, batch, size, epochs):
            descent.note(stats)
            descent.step()
        return descent.metrics(objective.stat_names)

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        optimizer = self.optimizer
        tensors = {f"{prefix}.steps": optimizer.steps}
        for moment, flat in (("mean", optimizer.means), ("square", optimizer.squares)):
            tensors |= {f"{prefix}.{moment}.{n}": v for n, v in self.network.by_name(flat).items()}
        return tensors
