"""The standard deviation of generalised state-dependent exploration (gSDE, Raffin et al. 2021).

The noise on action j is sum_i x_i W_ij, for the actor's last features x and W_ij ~ N(0, std_ij^2).
So the action at any one state is Gaussian, with the variance sum_i x_i^2 std_ij^2. That is all that
a loss needs. Only a collector needs W, which it keeps for several steps: see `_collect/sde.py`.
"""

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

SDE_FEATURES = "sde_features"
"""The name of the actor's output that holds x."""
SAC_MEAN_LIMIT = 2.0
"""With gSDE, SAC clips its means to plus or minus this, so that tanh does not flatten the noise."""
_EPSILON = 1e-6


def _weight_std(log_std: Tensor, use_expln: bool) -> Tensor:
    if not use_expln:
        return log_std.exp()
    return torch.where(log_std > 0, log_std.clamp(min=0).log1p() + 1, log_std.clamp(max=0).exp())


# The decorator makes this one call for the tracer, which has a native layer for it.
@wrap_torch_function(lambda features, *rest: (features,))
def sde_log_std(
    features: Tensor, log_std: Tensor, use_expln: bool, learns_features: bool
) -> Tensor:
    """Maps `features`, [samples, F], and `log_std`, [F, actions], to [samples, actions]."""
    if not learns_features:
        features = features.detach()
    variance = features.square() @ _weight_std(log_std, use_expln).square()
    return 0.5 * (variance + _EPSILON).log()


class SdeLogStd(nn.Module):
    """With `use_expln`, a weight's standard deviation grows only logarithmically above 1.

    Without `learns_features`, the standard deviation sends no gradient into the features.
    """

    def __init__(
        self, features: int, actions: int, start: float, *, use_expln: bool, learns_features: bool
    ) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((features, actions), start, dtype=torch.float32))
        self._use_expln, self._learns_features = use_expln, learns_features

    def weight_std(self) -> Tensor:
        """The standard deviation of each entry of W."""
        return _weight_std(self.log_std.detach(), self._use_expln)

    def forward(self, features: Tensor) -> Tensor:
        log_std: Tensor = sde_log_std(
            features.flatten(1), self.log_std, self._use_expln, self._learns_features
        )
        return log_std
