"""Truncated quantile critics (Kuznetsov et al. 2020).

TQC is SAC whose C critics each give N quantiles z_ci of the return, at the levels
t_i = (i + 1/2) / N. A gradient step differs from SAC's in three equations:

    targets  y_j = r + gamma * (z'_j(s', a') - alpha * log pi(a' | s')),   a' ~ pi(. | s')
    critics  loss = mean over c, i, j of |t_i - [y_j < z_ci(s, a)]| * huber(y_j - z_ci(s, a))
    actor    loss = mean(alpha * log pi(a | s) - mean over c, i of z_ci(s, a)),   a ~ pi(. | s)

The z'_j are the quantiles of all the target networks, pooled, without the largest
C * `top_quantiles_to_drop_per_net` of them. Leaving those out takes the place of SAC's minimum.
"""

from collections.abc import Callable

from fastrl._algos.sac import SACAlgorithm
from fastrl._models.backend import Backend
from fastrl.ops._td import bind_truncated_targets


class TQCAlgorithm(SACAlgorithm):
    def _bind_targets(self, backend: Backend) -> Callable[[], None]:
        return bind_truncated_targets(
            self._batch.rewards,  # r, [B]
            self._batch.discounts,  # gamma, or 0 after a termination, [B]
            self._critics.next_values,  # z'(s', a'), [C, B, N]
            self._next_actions.log_probs,  # log pi(a' | s'), [B]
            self._temperature.log_alpha,
            out=self._batch.targets,  # y, [B, the number that are kept]
            graphs=backend.graphs,
        )
