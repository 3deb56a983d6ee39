"""Compiled ops for any PyTorch training loop.

The kernels support float32 and float64, on the CPU and on CUDA. For any other dtype or device, an
op falls back to its reference implementation in `fastrl.ops.reference`. Importing this module also
registers each op as `torch.ops.fastrl.*`.
"""

from fastrl.ops import reference
from fastrl.ops._ppo_loss import ppo_loss_categorical, ppo_loss_gaussian
from fastrl.ops._scan import discount_cumsum, gae

__all__ = ["discount_cumsum", "gae", "ppo_loss_categorical", "ppo_loss_gaussian", "reference"]
