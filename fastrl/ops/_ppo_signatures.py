"""The two public forms of PPO's loss, written once for the compiled op and for its twin."""

from collections.abc import Callable

from torch import Tensor

from fastrl.ops._arguments import PpoArguments, named_stats


class PpoLosses:
    """`evaluate(arguments, gaussian)` checks, and returns the loss and the vector of statistics."""

    def __init__(self, evaluate: Callable[[PpoArguments, bool], tuple[Tensor, Tensor]]) -> None:
        self._evaluate = evaluate

    def ppo_loss_categorical(
        self,
        logits: Tensor,
        values: Tensor,
        actions: Tensor,
        old_log_probs: Tensor,
        advantages: Tensor,
        returns: Tensor,
        *,
        clip_range: float = 0.2,
        vf_coef: float = 0.5,
        ent_coef: float = 0.0,
        normalize_advantage: bool = True,
        old_values: Tensor | None = None,
        clip_range_vf: float | None = None,
        action_masks: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """PPO's loss (Schulman et al. 2017) for discrete actions, and its statistics.

        With r = exp(log_prob(actions) - old_log_probs), and means over the rows:

            loss = -mean(min(r A, clip(r, 1 - clip_range, 1 + clip_range) A))
                   + vf_coef * mean((values - returns)^2) - ent_coef * mean(entropy)

        It is differentiable in `logits` and `values`; the other tensors are constants.

        Args:
            logits: [..., A]. The tensors that follow have the shape of its leading dimensions.
            normalize_advantage: A = (advantages - mean) / (unbiased std + 1e-8).
            clip_range_vf: holds `values` within this distance of `old_values`.
            action_masks: [..., A], true for the legal actions.
            weights: makes every mean a weighted one. Rows of weight zero may hold anything.

        Returns:
            The loss, and scalar tensors under the names policy_loss, value_loss, entropy,
            approx_kl (the mean of r - 1 - log r) and clip_fraction.
        """
        # fmt: off
        given = PpoArguments(
            logits, None, values, actions, old_log_probs, advantages, returns, old_values,
            action_masks, weights, clip_range, clip_range_vf, vf_coef, ent_coef,
            normalize_advantage,
        )
        # fmt: on
        loss, stats = self._evaluate(given, False)
        return loss, named_stats(stats)

    def ppo_loss_gaussian(
        self,
        mean: Tensor,
        log_std: Tensor,
        values: Tensor,
        actions: Tensor,
        old_log_probs: Tensor,
        advantages: Tensor,
        returns: Tensor,
        *,
        clip_range: float = 0.2,
        vf_coef: float = 0.5,
        ent_coef: float = 0.0,
        normalize_advantage: bool = True,
        old_values: Tensor | None = None,
        clip_range_vf: float | None = None,
        action_masks: None = None,
        weights: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`ppo_loss_categorical` for a diagonal Gaussian policy.

        `mean` and `actions` are [..., A]. `log_std` is [A], [1, A], or of `mean`'s shape. The loss
        is differentiable in `mean`, `log_std` and `values`.
        """
        # fmt: off
        given = PpoArguments(
            mean, log_std, values, actions, old_log_probs, advantages, returns, old_values,
            action_masks, weights, clip_range, clip_range_vf, vf_coef, ent_coef,
            normalize_advantage,
        )
        # fmt: on
        loss, stats = self._evaluate(given, True)
        return loss, named_stats(stats)
