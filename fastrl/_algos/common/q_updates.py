"""Critics of observation and action, their targets, and the actor's step up their values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrl._algos.common.replay_sampler import ReplaySampler
from fastrl._algos.common.sgd import TrainState
from fastrl._buffers.ring import Copy, Drawn
from fastrl._buffers.rollout import RolloutBuffer, allocate
from fastrl._config.off_policy import OffPolicyActorCriticSettings
from fastrl._config.schedules import value_at
from fastrl._models.losses.ppo import PpoLoss
from fastrl._models.losses.td import ACTOR_STATS, bind_squash, bind_td_targets
from fastrl._models.networks.base import Network
from fastrl._models.networks.target import TargetNetwork
from fastrl._models.optim import StepRule, mean_over_ranks
from fastrl._models.policy import QPolicy
from fastrl._utils.seeding import RngStream, stream_key
from fastrl.ops._adam import Stats


class Minibatch:
    """The tables that each gradient step fills again. `inputs` are observations, then actions."""

    def __init__(self, policy: QPolicy, size: int) -> None:
        seen, actions = policy.input_size, policy.actions.size
        widths = {
            "observations": seen + actions,
            "next_inputs": seen + actions,
            "seen": seen,
            "next_seen": seen,
        }
        fields = {name: ((width,), torch.float32) for name, width in widths.items()}
        self.size, self.device = size, policy.device
        self.buffer = RolloutBuffer(
            1, size, fields | {"returns": ((), torch.float32)}, device=policy.device
        )
        self.inputs, self.next_inputs, self.observations, self.next_observations = (
            self.buffer[name][0] for name in widths
        )
        self.drawn = Drawn.empty(1, size, policy.device)

    def table(self, *shape: int) -> Tensor:
        return allocate(shape, device=self.device)

    def attach(self, memory: ReplaySampler, n_steps: int) -> None:
        copies = [
            *(Copy("observations", table) for table in (self.observations, self.inputs)),
            *(
                Copy("next_observations", table)
                for table in (self.next_observations, self.next_inputs)
            ),
            Copy("actions", self.inputs, self.observations.shape[1]),
        ]
        self.draw = memory.bind_draw(self.drawn, copies, n_steps)


class Critics:
    """Each descends (Q(s, a) - y)^2 / 2, where a' is `next_actor`'s action at s' and

    y = r + discount * (the least of the target networks' Q(s', a') - alpha * log p(a')).
    """

    def __init__(
        self,
        policy: QPolicy,
        settings: OffPolicyActorCriticSettings,
        batch: Minibatch,
        next_actor: Network,
        log_alpha: Tensor | None,
    ) -> None:
        self._policy, self._settings, self._batch = policy, settings, batch
        self._learners = [TrainState(critic, settings, policy.backend) for critic in policy.critics]
        graphs = policy.backend.graphs
        self.targets = [TargetNetwork(critic) for critic in policy.critics]
        rows, key = (
            batch.size,
            stream_key(settings.seed, RngStream.TARGET_ACTIONS, policy.comm.rank),
        )
        outputs = {
            head: batch.table(rows, policy.actions.size) for head in policy.distribution.heads
        }
        log_probs, next_values = batch.table(rows), batch.table(len(self.targets), rows)
        self._next_outputs = next_actor.bind_forward(batch.next_observations, outputs)
        self._next_actions = bind_squash(outputs, batch.next_inputs, log_probs, key, graphs)
        self._next_values = [
            target.network.bind_forward(batch.next_inputs, {"value": values[:, None]})
            for target, values in zip(self.targets, next_values, strict=True)
        ]
        steps = batch.drawn.rewards[0], batch.drawn.discounts[0]
        self._returns = bind_td_targets(
            *steps, next_values, log_probs, log_alpha, batch.buffer["returns"][0], graphs
        )
        self._objective = PpoLoss(distribution=policy.distribution, trains_actor=False, vf_coef=0.5)
        self._order = torch.arange(rows, device=policy.device)

    def _rule(self, progress: float) -> StepRule:
        s = self._settings
        rate = s.learning_rate if s.critic_learning_rate is None else s.critic_learning_rate
        return self._learners[0].rule(value_at(rate, progress), progress)

    def begin_report(self, progress: float) -> None:
        self._fits, stats = [], len(self._objective.stat_names)
        for learner in self._learners:
            network = learner.network
            compute_gradients = network.bind_loss(self._objective, self._batch.buffer, self._order)
            compute_gradients = mean_over_ranks(
                compute_gradients, network.gradients, stats, self._policy.comm
            )
            learner.optimizer.begin(self._rule(progress))
            self._fits.append((compute_gradients, learner.optimizer))

    def schedule(self, progress: float) -> None:
        rule = self._rule(progress)
        for learner in self._learners:
            learner.optimizer.set_rates(rule)

    def fit(self, step: int, noise_std: float = 0, noise_clip: float = 0) -> None:
        """One step on the minibatch. The noise is for an actor that has none of its own."""
        self._next_outputs()
        self._next_actions.draw(step, noise_std, noise_clip)
        for forward in self._next_values:
            forward()
        self._returns()
        for compute_gradients, optimizer in self._fits:
            optimizer.step(compute_gradients(0, self._batch.size))

    def metrics(self) -> dict[str, float]:
        found = [optimizer.metrics(self._objective.stat_names)() for _, optimizer in self._fits]
        if not found[0]["gradient_steps"]:
            return {"gradient_steps": 0}
        loss, norm = (
            sum(one[name] for one in found) / len(found) for name in ("value_loss", "grad_norm")
        )
        return {
            "value_loss": loss,
            "critic_grad_norm": norm,
            "critic_learning_rate": found[0]["learning_rate"],
            "gradient_steps": found[0]["gradient_steps"],
        }

    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for index, (learner, target) in enumerate(zip(self._learners, self.targets, strict=True)):
            twin = f"twin{index}." * (index > 0)
            tensors |= learner.tensors(f"{twin}critic_optimizer") | target.tensors(f"{twin}target")
        return tensors


class Actor:
    """It descends alpha * log p(a) - the least of the `judges`' Q(s, a), for its own action a.

    Each judge's backward pass gives dQ/da, and that feeds the actor's.
    """

    def __init__(
        self,
        policy: QPolicy,
        settings: OffPolicyActorCriticSettings,
        batch: Minibatch,
        judges: Sequence[Network],
        log_alpha: Tensor | None,
    ) -> None:
        self._settings, self._rows = settings, batch.size
        self._learner = TrainState(policy.actor, settings, policy.backend)
        shape = (batch.size, policy.actions.size)
        key = stream_key(settings.seed, RngStream.ACTOR_ACTIONS, policy.comm.rank)
        outputs, gradients = (
            {head: batch.table(*shape) for head in policy.distribution.heads} for _ in range(2)
        )
        values, slopes = batch.table(len(judges), batch.size), batch.table(len(judges), *shape)
        ones = {"value": batch.table(batch.size, 1).fill_(1)}
        self._tape = policy.actor.bind_saved_forward(batch.observations, outputs, gradients)
        self._judges = [
            judge.bind_input_gradients(batch.inputs, {"value": value[:, None]}, ones, slope)
            for judge, value, slope in zip(judges, values, slopes, strict=True)
        ]
        # Its actions replace the stored ones, which the critics are done with.
        log_probs, graphs = batch.table(batch.size), policy.backend.graphs
        self._actions = bind_squash(outputs, batch.inputs, log_probs, key, graphs)
        self._actions.bind_loss(
            values, slopes, log_alpha, gradients["policy"], gradients.get("log_std")
        )
        self._accumulate = mean_over_ranks(
            self._differentiate, policy.actor.gradients, len(ACTOR_STATS), policy.comm
        )

    def _rule(self, progress: float) -> StepRule:
        return self._learner.rule(value_at(self._settings.learning_rate, progress), progress)

    def begin_report(self, progress: float) -> None:
        self._learner.optimizer.begin(self._rule(progress))

    def schedule(self, progress: float) -> None:
        self._learner.optimizer.set_rates(self._rule(progress))

    def improve(self, step: int) -> Stats:
        """One step on the minibatch. Returns ACTOR_STATS."""
        self._tape.forward()
        self._actions.draw(step, 0, 0)
        self._learner.optimizer.step(stats := self._accumulate(0, self._rows))
        return stats

    def _differentiate(self, start: int, stop: int) -> Stats:
        for judge in self._judges:
            judge()
        stats = self._actions.differentiate()
        self._tape.backward()
        return stats

    def metrics(self) -> dict[str, float]:
        found = self._learner.optimizer.metrics(ACTOR_STATS)()
        if not found["gradient_steps"]:
            return {}
        return {
            ("actor_gradient_steps" if n == "gradient_steps" else n): v for n, v in found.items()
        }

    def tensors(self) -> dict[str, Tensor]:
        return self._learner.tensors("optimizer")
