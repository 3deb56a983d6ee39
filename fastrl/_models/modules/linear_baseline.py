"""A critic that is linear in features of the observation and the time (Duan et al. 2016)."""

import torch
from torch import Tensor, nn

from fastrl._distributed.base import Communicator
from fastrl._models.normalizers import OBSERVATION_CLIP
from fastrl._utils.errors import RunError
from fastrl._utils.resources import require_memory
from fastrl.ops._device import read

_STEPS_PER_UNIT = 100
_TIME_FEATURES = 4
_RIDGE = 1e-5
# This limits how many float64 features are held at once.
_FEATURES_AT_ONCE = 1 << 18
_MATRICES_TO_SOLVE = 8


class LinearBaseline(nn.Module):
    """Its features are x and x^2 for the clipped input x, and 1, t, t^2 and t^3 for t = step / 100.

    It takes inputs as a network's first layer does: normalised, if there is a normaliser.
    """

    weights: Tensor
    last_step: Tensor
    """The latest episode step that it was fitted on. Later steps are clipped to it, since a cubic
    would run away beyond its data.
    """

    def __init__(self, inputs: int, device: torch.device) -> None:
        super().__init__()
        size = 2 * inputs + _TIME_FEATURES
        require_memory(_MATRICES_TO_SOLVE * 8 * size**2, f"baseline linear, on {inputs:,} inputs,")
        self.register_buffer("weights", torch.zeros(size, dtype=torch.float64, device=device))
        self.register_buffer("last_step", self.weights.new_zeros(()))
        self.rows_at_once = max(_FEATURES_AT_ONCE // size, size)

    @staticmethod
    def _features(inputs: Tensor, steps: Tensor) -> Tensor:
        x = inputs.clamp(-OBSERVATION_CLIP, OBSERVATION_CLIP).double()
        t = steps.double()[:, None] / _STEPS_PER_UNIT
        return torch.cat([x, x * x, torch.ones_like(t), t, t * t, t * t * t], 1)

    def forward(self, inputs: Tensor, steps: Tensor) -> Tensor:
        features = self._features(inputs, torch.minimum(steps.double(), self.last_step))
        return (features * self.weights).sum(1).float()

    def fit(self, inputs: Tensor, steps: Tensor, targets: Tensor, comm: Communicator) -> float:
        """Fits by ridge regression on all ranks' samples. Returns the mean squared error left."""
        size = len(self.weights)
        sums = self.weights.new_zeros((size + 1, size + 1))
        for x, t, y in zip(
            *(tensor.split(self.rows_at_once) for tensor in (inputs, steps, targets)), strict=True
        ):
            tensor = torch.cat([self._features(x, t), y.double()[:, None]], 1)
            sums.addmm_(tensor.T, tensor)
        products = read(sums)
        comm.sum(products)
        # One rank solves, so that all get the same bits.
        solution, error = comm.from_root(lambda: _solve(torch.from_numpy(products)))
        self.weights.copy_(torch.tensor(solution, dtype=torch.float64, device="cpu"))
        self.last_step.fill_(comm.reduce(float(read(steps).max(initial=0)), max))
        return error


def _solve(products: Tensor) -> tuple[list[float], float]:
    """`products` is Z^T Z, where the columns of Z are the features and then the target."""
    if not products.isfinite().all():
        raise RunError("training diverged: the returns overflow float32. Try normalize_reward")
    gram, moments = products[:-1, :-1], products[:-1, -1]
    ridged = gram + _RIDGE * torch.eye(len(gram), dtype=gram.dtype, device="cpu")
    # With a unit diagonal, the rank that the solver finds does not depend on the features' scales.
    scale = ridged.diagonal().rsqrt()
    weights = scale * (
        torch.linalg.pinv(ridged * scale * scale[:, None], hermitian=True) @ (scale * moments)
    )
    squares = products[-1, -1] - 2 * weights @ moments + weights @ gram @ weights
    rows = gram[-_TIME_FEATURES, -_TIME_FEATURES]
    return weights.tolist(), max(float(squares / rows), 0.0)
