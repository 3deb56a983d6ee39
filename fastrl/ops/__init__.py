"""Compiled ops for any training loop.

Importing this module also registers each op as `torch.ops.fastrl.*`. The kernels serve float32
and float64 on the CPU; other dtypes and devices take the twins in `fastrl.ops.reference`.
"""

from fastrl.ops import reference
from fastrl.ops._ppo_loss import ppo_loss_categorical, ppo_loss_gaussian
from fastrl.ops._scan import discount_cumsum, gae

__all__ = ["discount_cumsum", "gae", "ppo_loss_categorical", "ppo_loss_gaussian", "reference"]
