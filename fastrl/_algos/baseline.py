"""The critic's side of an update: it gives the advantages, and if it stands apart, is fitted."""

from collections.abc import Mapping

from torch import Tensor

from fastrl._algos.archive import Archive
from fastrl._algos.descent import Number
from fastrl._algos.learner import Learner
from fastrl._algos.minibatches import Minibatches
from fastrl._algos.targets import Targets
from fastrl._objectives import PpoObjective
from fastrl._policy import Policy
from fastrl._rollout import Batch, Rollout
from fastrl._settings.on_policy import OnPolicySettings
from fastrl._settings.schedule import value_at


class Baseline:
    """`rate` is the actor's, which a critic takes unless it has its own."""

    def __init__(
        self, policy: Policy, settings: OnPolicySettings, minibatches: Minibatches, threads: int
    ) -> None:
        self._policy, self._settings, self._minibatches = policy, settings, minibatches
        self._targets = Targets(policy, reward_to_go=settings.value_target == "reward_to_go")
        self.fields = self._targets.fields
        self._learner = None
        if policy.critic is not None and settings.separate_critic:
            self._learner = Learner(
                policy.critic, settings, threads, policy.comm, settings.critic_max_grad_norm
            )
        self._previous = (
            Archive(policy, "previous_rollout") if settings.baseline_fit == "both" else None
        )
        # Two rollouts, and their joined copy.
        self.kept_bytes_per_row = 4 * self._previous.row_bytes if self._previous else 0

    def before_actor(self, rollout: Rollout, rate: Number, progress: float) -> dict[str, Number]:
        """Fills `fields`."""
        s = self._settings
        discounts = value_at(s.gamma, progress), value_at(s.gae_lambda, progress)
        metrics = {"explained_variance": self._targets.compute(rollout, *discounts)}
        if s.baseline_fit == "previous":
            return metrics
        batch: Batch = rollout
        if self._previous:
            self._previous.add(rollout)
            batch = self._previous.joined({})
            del self._previous.rollouts[:-1]
        metrics |= self._fit_rollout(batch, rate, progress)
        self._targets.revise_advantages(rollout, *discounts)
        return metrics

    def after_actor(self, rollout: Rollout, rate: Number, progress: float) -> dict[str, Number]:
        is_due = self._settings.separate_critic and self._settings.baseline_fit == "previous"
        return self._fit_rollout(rollout, rate, progress) if is_due else {}

    def _fit_rollout(self, batch: Batch, rate: Number, progress: float) -> dict[str, Number]:
        s = self._settings
        epochs, clip_range = s.n_critic_updates or s.passes, value_at(s.clip_range_vf, progress)
        return self.fit(
            batch, s.critic_batch_size or s.batch_size, epochs, rate, progress, clip_range
        )

    def fit(
        self,
        batch: Batch,
        size: int | None,
        epochs: int,
        rate: Number,
        progress: float,
        clip_range: float | None = None,
    ) -> dict[str, Number]:
        policy, s = self._policy, self._settings
        if self._learner is None:
            assert policy.linear_baseline is not None
            names = ("observations", "episode_steps", "returns")
            rows, steps, returns = batch.buffer.gather(batch.rows, names).values()
            return {
                "value_loss": policy.linear_baseline.fit(
                    policy.sight.critic.inputs(rows), steps, returns, policy.comm
                )
            }
        if s.critic_learning_rate is not None:
            rate = value_at(s.critic_learning_rate, progress)
        objective = PpoObjective(
            distribution=policy.distribution,
            value_size=policy.traits.rewards,
            trains_actor=False,
            clip_range_vf=clip_range,
            vf_coef=value_at(s.vf_coef, progress),
        )
        found = self._learner.fit(self._minibatches, objective, batch, size, epochs, rate, progress)
        own = {f"critic_{name}": found[name] for name in ("grad_norm", "gradient_steps")}
        return {"value_loss": found["value_loss"], "critic_learning_rate": rate, **own}

    def tensors(self) -> dict[str, Tensor]:
        own = self._learner.tensors("critic_optimizer") if self._learner else {}
        return {"shuffles": self._minibatches.shuffles, **own}

    def carried(self) -> dict[str, Tensor]:
        carried = self._previous.carried() if self._previous else {}
        if self._targets.running_returns is not None:
            carried["discounted_returns"] = self._targets.running_returns
        return carried

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self._targets.running_returns = carried.get("discounted_returns")
        if self._previous:
            self._previous.resume(carried)
